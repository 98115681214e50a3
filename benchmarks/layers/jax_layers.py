"""Each workload in JAX: once with this package, and once as a lax user would write it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

from benchmarks.layers.workloads import Workload

Layer = Callable[..., jax.Array]


def _convolution(workload: Workload, module: Any) -> Layer:
    axes = "DHW"[-len(workload.spatial) :]
    data, kernel = (
        (f"N{axes}C", f"{axes}IO") if workload.channels_last else (f"NC{axes}", f"OI{axes}")
    )
    geometry = {"window_strides": workload.stride, "padding": workload.padding}
    if workload.op == "conv_transpose":  # As Flax emits it.
        pads = zip(workload.span, workload.padding)
        geometry = {
            "window_strides": [1] * len(axes),
            "padding": [(k - 1 - low, k - 1 - high) for k, (low, high) in pads],
            "lhs_dilation": workload.stride,
        }
    return functools.partial(
        module.conv_general_dilated,
        **geometry,
        rhs_dilation=workload.dilation,
        dimension_numbers=(data, kernel, data),
        feature_group_count=workload.groups,
    )


def our_layer(workload: Workload) -> Layer:
    if workload.is_convolution:
        return _convolution(workload, jco)
    last, padding = workload.channels_last, workload.padding
    if workload.op == "conv_bias_relu":
        # The weight arrives as HWIO, as lax's does.
        return lambda x, w, b: nn.conv(
            x,
            w.transpose(3, 2, 0, 1),
            b,
            workload.stride,
            padding,
            activation="relu",
            channels_last=last,
        )
    if workload.op == "lrn":
        return lambda x: nn.local_response_norm(x, workload.size)
    if workload.op == "softmax":
        return lambda x: nn.softmax(x, 1)
    pool = getattr(nn, workload.op)
    return lambda x: pool(x, workload.window, workload.stride, padding, channels_last=last)


def lax_layer(workload: Workload) -> Layer:
    if workload.is_convolution:
        return _convolution(workload, lax)
    if workload.op == "conv_bias_relu":
        return lambda x, w, b: jax.nn.relu(_convolution(workload, lax)(x, w) + b)
    if workload.op == "softmax":
        return lambda x: jax.nn.softmax(x, 1)
    if workload.op == "lrn":
        size = workload.size
        reach = [(0, 0), (size // 2, (size - 1) // 2), (0, 0), (0, 0)]
        return lambda x: (
            x
            * (
                1
                + 1e-4
                / size
                * lax.reduce_window(x * x, 0.0, lax.add, (1, size, 1, 1), (1,) * 4, reach)
            )
            ** -0.75
        )

    def whole(spatial: Any, filler: Any) -> list[Any]:
        return [filler, *spatial, filler] if workload.channels_last else [filler, filler, *spatial]

    geometry = (
        whole(workload.window, 1),
        whole(workload.stride, 1),
        whole(map(tuple, workload.padding), (0, 0)),
    )
    if workload.op == "max_pool":
        return lambda x: lax.reduce_window(x, -math.inf, lax.max, *geometry)
    return lambda x: lax.reduce_window(x, 0.0, lax.add, *geometry) / math.prod(workload.window)


def step_of(layer: Layer, workload: Workload) -> Any:
    """Compiles (cotangent, *arguments) -> (value, *gradients)."""

    def step(cotangent: jax.Array, *arguments: jax.Array) -> tuple[jax.Array, ...]:
        if not workload.has_gradients:
            return (layer(*arguments),)
        value, pullback = jax.vjp(layer, *arguments)
        return (value, *pullback(cotangent))

    return jax.jit(step)
