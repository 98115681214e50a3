"""Activations, softmax and LRN, and their derivatives, by formula."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_ops.problem import SameShape
from jax_cudnn_ops.routes.reference.arithmetic import widened

ACTIVATE: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "sigmoid": lax.logistic,
    "tanh": lax.tanh,
}


def activation_derivative(function: str, y: jax.Array, direction: jax.Array) -> jax.Array:
    if function == "relu":
        return jnp.where(y <= 0, 0, direction)  # A NaN lets the direction through, as in PyTorch.
    wide = widened(y)
    slope = wide * (1 - wide) if function == "sigmoid" else (1 - wide) * (1 + wide)
    return (slope * widened(direction)).astype(y.dtype)


def _softmax(problem: SameShape, *operands: jax.Array) -> jax.Array:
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


def _lrn(problem: SameShape, x: jax.Array, *rest: jax.Array) -> jax.Array:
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


def run(problem: SameShape, *operands: jax.Array) -> jax.Array:
    if problem.is_empty:
        return operands[-1]
    wide = [widened(operand) for operand in operands]
    if problem.function == "lrn":
        result = _lrn(problem, *wide)
    elif problem.function not in ACTIVATE:
        result = _softmax(problem, *wide)
    elif problem.kind == "forward":
        result = ACTIVATE[problem.function](*wide)
    else:
        result = activation_derivative(problem.function, *wide)
    return result.astype(problem.dtype)
