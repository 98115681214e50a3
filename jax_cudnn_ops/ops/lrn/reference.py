"""LRN and its derivatives, by formula."""

import jax
from jax import lax

from jax_cudnn_ops.ops.lrn.problem import Lrn


def formula(problem: Lrn, x: jax.Array, *rest: jax.Array) -> jax.Array:
    def neighbours(array: jax.Array, leans_forward: bool) -> jax.Array:
        reach = (problem.size // 2, (problem.size - 1) // 2)
        window, padding = [1] * x.ndim, [(0, 0)] * x.ndim
        window[1], padding[1] = problem.size, (reach[1], reach[0]) if leans_forward else reach
        return lax.reduce_window(array, 0.0, lax.add, window, [1] * x.ndim, padding)

    weight = problem.alpha / problem.size
    scale = problem.k + weight * neighbours(x * x, problem.leans_forward)
    factor = scale**-problem.beta
    if problem.kind == "forward":
        return x * factor
    direction = rest[-1]
    if problem.beta == 0:
        return direction  # The slope below would be 0 / 0 where the scale is zero.
    slope = -2 * problem.beta * weight * x * factor / scale
    if problem.kind == "tangent":
        return direction * factor + slope * neighbours(x * direction, problem.leans_forward)
    return direction * factor + x * neighbours(slope * direction, not problem.leans_forward)
