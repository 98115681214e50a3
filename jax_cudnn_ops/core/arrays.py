"""Small pieces that the references share."""

import jax
import jax.numpy as jnp

from jax_cudnn_ops.core.problem import Tensor


def widened(array: jax.Array) -> jax.Array:
    """16-bit floats as f32, in which they are accumulated."""
    return array.astype("float32") if array.dtype in (jnp.float16, jnp.bfloat16) else array


def filled(tensor: Tensor, value: jax.typing.ArrayLike, like: jax.Array) -> jax.Array:
    """A constant that, inside `shard_map`, varies over the same axes as `like`."""
    constant = jnp.full(tensor.shape, value, tensor.dtype)
    varying = tuple(jax.typeof(like).manual_axis_type.varying)
    return jax.lax.pcast(constant, varying, to="varying") if varying else constant
