"""Means and variances that stay right when the mean is large."""

import jax
import jax.numpy as jnp
from jax import lax


def mean_of(values: jax.Array, axes: int | tuple[int, ...]) -> jax.Array:
    """Keeps the axes. A second round takes off what rounding left of a large mean."""
    rough = lax.stop_gradient(values.mean(axes, keepdims=True))
    return rough + (values - rough).mean(axes, keepdims=True)


def pooled(mean: jax.Array, variance: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """The moments of equally large parts, as those of the whole."""
    whole = mean_of(mean, axis)
    return whole, (variance + jnp.square(mean - whole)).mean(axis, keepdims=True)
