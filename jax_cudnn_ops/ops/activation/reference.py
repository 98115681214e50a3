"""The activations and their derivatives, by formula."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_ops.core.arrays import widened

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
