"""Sampling by gathers, with PyTorch's derivatives at the kinks. JAX derives the other kinds."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_ops.core.arrays import filled, widened
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.grid_sample.problem import GridSample


class _Side(NamedTuple):
    at: jax.Array
    exists: jax.Array
    weight: jax.Array | int


def _position(problem: GridSample, coordinate: jax.Array, size: int) -> jax.Array:
    """As points.cuh has it, which also says where NaN goes."""
    start, span = (0, size - 1) if problem.align_corners else (-0.5, size)
    at = (coordinate + 1) * (span / 2) + start
    if problem.padding_mode == "zeros":
        return jnp.where((at > -2) & (at < size + 1), at, -2)
    if problem.padding_mode == "reflection":
        turned = jnp.fmod(jnp.abs(at - start), 2 * span)
        at = jnp.where(turned >= span, 2 * span - turned, turned) + start
    return jnp.where(at > 0, jnp.where(at < size - 1, at, size - 1), 0)


def _sides(problem: GridSample, coordinate: jax.Array, size: int) -> Iterator[_Side]:
    at = _position(problem, coordinate, size)
    first = lax.stop_gradient(jnp.rint(at) if problem.mode == "nearest" else jnp.floor(at))
    weights: list[Any] = [1] if problem.mode == "nearest" else [1 - (at - first), at - first]
    for side, weight in enumerate(weights):
        index = first.astype("int32") + side
        yield _Side(index.clip(0, size - 1), (index >= 0) & (index < size), weight)


def _sampled(problem: GridSample, x: jax.Array, grid: jax.Array) -> jax.Array:
    x, coordinates = widened(x), jnp.unstack(widened(grid), axis=1)[::-1]
    axes = map(functools.partial(_sides, problem), coordinates, problem.image)
    gather = jax.vmap(lambda image, *at: image.at[:, *at].get(mode="promise_in_bounds"))
    terms = []
    for corner in itertools.product(*axes):
        indices, insides, weights = zip(*corner)
        exists, zero = functools.reduce(jnp.logical_and, insides)[:, None], jnp.zeros((), x.dtype)
        term = jnp.where(exists, gather(x, *indices), zero)
        if problem.mode != "nearest":  # The second mask keeps an infinite cotangent out.
            term = jnp.where(
                exists,
                term * functools.reduce(jnp.multiply, weights)[:, None].astype(x.dtype),
                zero,
            )
        terms.append(term)
    return functools.reduce(jnp.add, terms).astype(problem.dtype)


def run(problem: GridSample, first: jax.Array, grid: jax.Array, *last: jax.Array) -> Arrays:
    if problem.is_empty:
        return [filled(problem.results[0], 0, first)]
    sample = functools.partial(_sampled, problem)
    if problem.kind == "forward":
        return [sample(first, grid)]
    if problem.kind == "image_gradient":
        return [*jax.vjp(lambda x: sample(x, grid), filled(problem.x, 0, first))[1](first)]
    if problem.kind == "tangent":
        return [jax.jvp(functools.partial(sample, first), (grid,), last)[1]]
    return [*jax.vjp(functools.partial(sample, first), grid)[1](*last)]
