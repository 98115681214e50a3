"""Small layers in plain JAX, and checks of what fusing makes of them."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

import jax_cudnn_ops as jco
from jax_cudnn_ops.core.jaxprs import without_dead_code

from support import assert_close, in_float64_on_cpu, normal, run, with_gradients
from support.forcing import fusing_at_any_size, on_own_kernels


def conv(x, w, groups=1, layout="NHWC"):
    w = w / np.sqrt(w[..., 0].size).item()
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", None, None, (layout, "HWIO", layout), groups
    )


def norm(kind, x, weight, bias, channels):
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    spatial = tuple(axis for axis in range(1, x.ndim) if axis != channels)
    if kind == "group":
        grouped = wide.reshape(*x.shape[:channels], 2, -1, *x.shape[channels + 1 :])
        axes = tuple(axis for axis in range(1, grouped.ndim) if axis != channels)
        moments = grouped.mean(axes), jnp.square(grouped).mean(axes)
        mean, square = (
            jnp.expand_dims(m.repeat(x.shape[channels] // 2, 1), spatial) for m in moments
        )
        variance = square - mean**2
    else:
        axes = (0, *spatial) if kind == "batch" else spatial
        mean, variance = wide.mean(axes, keepdims=True), wide.var(axes, keepdims=True)
    weight, bias = (jnp.expand_dims(each, (0, *spatial)) for each in (weight, bias))
    return ((x - mean) * (lax.rsqrt(variance + 1e-5) * weight) + bias).astype(x.dtype)


def large_operations(fn, *args):
    """How often each primitive reads or makes an array as large as the first argument."""

    def names(jaxpr):
        for equation in jaxpr.eqns:
            if inner := list(jaxprs_in_params(equation.params)):
                yield from (name for each in inner for name in names(each))
            elif any(v.aval.size >= args[0].size for v in (*equation.invars, *equation.outvars)):
                yield equation.primitive.name

    found = collections.Counter(names(without_dead_code(jax.make_jaxpr(fn)(*args)).jaxpr))
    free = ("reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type")
    return {name: count for name, count in found.items() if name not in free}


def assert_right(layers, arrays, precision="tf32"):
    """With its gradients, on our kernels. Gives the large operations of that step."""
    step = with_gradients(jco.optimize(layers))
    with fusing_at_any_size(), on_own_kernels():
        actual, operations = run(step, *arrays), large_operations(step, *arrays)
    assert_close(actual, in_float64_on_cpu(with_gradients(layers), *arrays), precision)
    return operations


def exact_in_tf32(rng, *shapes):
    """So that both sides agree on which side of a kink a value lies."""
    return [normal(rng, shape, "float16").astype("float32") for shape in shapes]
