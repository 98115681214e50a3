"""Global pools as plain reductions. XLA gathers a sharded image for one window or a scatter."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_ops.core.arrays import widened
from jax_cudnn_ops.core.problem import FLOATS
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.pooling.problem import Pooling


def run(problem: Pooling, *operands: jax.Array) -> Arrays | None:
    is_padded = any(problem.low + problem.high) or problem.span != problem.window
    is_unusual = problem.by_value or problem.selects_as_lax or problem.dtype not in FLOATS
    if not problem.is_global or is_padded or is_unusual:
        return None
    *taps, source = operands
    axes, count = tuple(range(2, source.ndim)), math.prod(problem.image)
    if problem.mode == "avg":
        wide = widened(source)
        total = wide if problem.kind == "gradient" else wide.sum(axes, keepdims=True)
        mean = (total / (problem.divisor or count)).astype(problem.dtype)
        return [jnp.broadcast_to(mean, problem.results[0].shape)]

    # The one window's taps are the image's positions.
    positions = sum(
        lax.broadcasted_iota("int32", problem.image_tensor.shape, axis)
        * math.prod(problem.image[axis - 1 :])
        for axis in axes
    )
    if taps:
        chosen = jnp.where(positions == taps[0].astype("int32"), source, 0)
        return [chosen if problem.kind == "gradient" else chosen.sum(axes, keepdims=True)]
    # As in PyTorch: the last NaN wins, or else the first of equal maxima.
    last_nan = jnp.where(jnp.isnan(source), positions, -1).max(axes, keepdims=True)
    y = jnp.where(last_nan < 0, source.max(axes, keepdims=True), jnp.nan)
    first = jnp.where(source == y, positions, count).min(axes, keepdims=True)
    winners = jnp.where(last_nan < 0, first, last_nan).astype(problem.taps_tensor.dtype)
    return [y, winners] if problem.kind == "argmax" else [y]
