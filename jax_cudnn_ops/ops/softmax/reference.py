"""Softmax, its logarithm and their derivatives, by formula."""

import jax
import jax.numpy as jnp

from jax_cudnn_ops.ops.softmax.problem import Softmax


def formula(problem: Softmax, *operands: jax.Array) -> jax.Array:
    def total(array: jax.Array) -> jax.Array:
        return array.sum(problem.axis, keepdims=True)

    logarithmic = problem.function == "log_softmax"
    if problem.kind == "forward":
        return (jax.nn.log_softmax if logarithmic else jax.nn.softmax)(operands[0], problem.axis)
    y, direction = operands
    if not logarithmic:
        return y * (direction - total(y * direction))
    if problem.kind == "tangent":
        return direction - total(jnp.exp(y) * direction)
    return direction - jnp.exp(y) * total(direction)
