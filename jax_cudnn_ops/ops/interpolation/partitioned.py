"""Enlarging by whole factors as shifts and repeats, which XLA partitions by exchanging halos."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_ops.core.arrays import filled, widened
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.interpolation.problem import Interpolation


def _enlarged(problem: Interpolation, x: jax.Array) -> jax.Array:
    for axis, (size, count) in enumerate(zip(problem.image, problem.output), 2):
        (starts, weights), factor = problem.table(axis - 2), count // size
        # How far each tap lies from the input that its output repeats.
        distances = (starts - np.arange(count) // factor)[:, None] + np.arange(weights.shape[1])
        terms = []
        for distance in map(int, np.unique(distances[weights != 0])):
            edges = [(-distance, distance, 0) if n == axis else (0, 0, 0) for n in range(x.ndim)]
            shifted = jnp.repeat(lax.pad(x, jnp.zeros((), x.dtype), edges), factor, axis)
            weight = np.where(distances == distance, weights, 0).sum(1).astype(x.dtype)
            weight = weight.reshape([-1 if n == axis else 1 for n in range(x.ndim)])
            # As in the kernel, a tap without weight does not spread an infinity.
            terms.append(jnp.where(weight != 0, shifted * weight, 0))
        x = functools.reduce(jnp.add, terms)
    return x


def run(problem: Interpolation, x: jax.Array) -> Arrays | None:
    is_whole = not any(count % size for size, count in zip(problem.image, problem.output))
    if not (is_whole and jnp.issubdtype(x.dtype, jnp.floating)):
        return None
    enlarge, x = (
        functools.partial(_enlarged, dataclasses.replace(problem, kind="forward")),
        widened(x),
    )
    if problem.kind == "forward":
        return [enlarge(x).astype(problem.dtype)]
    image = filled(problem.results[0]._replace(dtype=x.dtype.name), 0, x)
    return [jax.linear_transpose(enlarge, image)(x)[0].astype(problem.dtype)]
