"""Small pieces that the references share."""

import jax
import jax.numpy as jnp

from jax_cudnn_ops.core.problem import Tensor


def widened(array: jax.Array) -> jax.Array:
    """Floats of under 32 bits as f32, in which they are accumulated."""
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype("float32") if is_narrow else array


def filled(tensor: Tensor, value: jax.typing.ArrayLike, like: jax.Array) -> jax.Array:
    """A constant that, inside `shard_map`, varies over the same axes as `like`."""
    constant = jnp.full(tensor.shape, value, tensor.dtype)
    varying = tuple(jax.typeof(like).manual_axis_type.varying)
    return jax.lax.pcast(constant, varying, to="varying") if varying else constant
