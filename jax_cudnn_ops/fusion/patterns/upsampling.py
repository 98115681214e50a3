"""Any nearest upsampling before a convolution."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_ops.adoption.adopted import adopting
from jax_cudnn_ops.core.problem import HALVES, Sizes
from jax_cudnn_ops.core.route import first_reason
from jax_cudnn_ops.fusion.fusions import OTHER_TYPE, Fusion, fusion
from jax_cudnn_ops.fusion.graph import Graph, Node, Value
from jax_cudnn_ops.fusion.patterns.resizes import resize_in
from jax_cudnn_ops.fusion.patterns.views import (
    TOO_SMALL,
    Broadcast,
    before_batching,
    broadcast_from,
    is_float,
    is_small,
)

# A gradient gathers all that an element became, so beyond this too few threads have the work.
_MOST_FACTOR = 4
_MOST_SHARE_OF_PRODUCTS = 0.5


def _factors(small: Sizes, large: Sizes) -> Sizes | None:
    is_whole = len(small) == len(large) and not any(m % n for n, m in zip(small, large))
    return tuple(m // n for n, m in zip(small, large)) if is_whole else None


def repetition(graph: Graph, value: Value) -> tuple[Value, Sizes] | None:
    """Of a broadcast and a reshape, as `jnp.repeat` makes: its source, and each axis's factor."""
    node = graph.producer(value, "reshape")
    if (
        not node
        or node.params["dimensions"]
        or not graph.producer(node.inputs[0], "broadcast_in_dim")
    ):
        return None
    source, broadcast = broadcast_from(graph, node.inputs[0], node.inputs[0].aval.shape)
    if source.aval.dtype != value.aval.dtype or not (
        factors := _factors(source.aval.shape, value.aval.shape)
    ):
        return None
    sizes = source.aval.shape
    interleaved = (tuple(itertools.chain(*zip(sizes, f))) for f in ([1] * len(sizes), factors))
    return (source, factors) if Broadcast(*interleaved).varying == broadcast.varying else None


def _smallest(graph: Graph, value: Value) -> Value:
    """The value of which this one is the nearest upsampling, or else itself."""
    node = graph.producer(value, "jit")
    if node and (resize := resize_in(node)) and resize.only_repeats:
        return _smallest(graph, node.inputs[0])
    found = repetition(graph, value)
    return _smallest(graph, found[0]) if found else value


def _upsampled_convolution(settings: Any, factors: Sizes, x: jax.Array, w: jax.Array) -> jax.Array:
    """Neighbouring taps that read the same element are summed."""
    params, summed = dict(settings), w
    x = x.reshape(-1, *x.shape[1 - w.ndim :]).astype(w.dtype)
    lhs_axes, rhs_axes = (spec[2:] for spec in params["dimension_numbers"][:2])
    steps = tuple(factors[axis] for axis in lhs_axes)
    for axis, step in zip(rhs_axes, steps):
        pads = (
            [(n, step - 1 - n) if a == axis else (0, 0) for a in range(w.ndim)] for n in range(step)
        )
        summed = functools.reduce(jnp.add, [jnp.pad(summed, each) for each in pads])
    padding = tuple((low + n - 1, high + n - 1) for (low, high), n in zip(params["padding"], steps))
    params |= {"padding": padding, "lhs_dilation": steps, "out_sharding": None}
    return adopting(functools.partial(lax.conv_general_dilated, **params), x, summed)


def _why_taps_stay_apart(node: Node, factors: Sizes) -> str | None:
    (lhs, rhs), params = node.inputs, node.params
    lhs_axes, rhs_axes = (spec[2:] for spec in params["dimension_numbers"][:2])
    axes = [(factors[a], rhs.aval.shape[b]) for a, b in zip(lhs_axes, rhs_axes)]
    share = math.prod((window + factor - 1) / (window * factor) for factor, window in axes)
    steps = {*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]}
    return first_reason(
        {
            "the convolution has a stride or a dilation": steps != {1},
            "rounding summed taps to 16 bits would bias the result": rhs.aval.dtype.name in HALVES,
            TOO_SMALL: is_small(lhs),
            "summing its taps would not save enough to be faster": max(factors) > _MOST_FACTOR
            or share > _MOST_SHARE_OF_PRODUCTS,
        }
    )


def fuse_with_convolutions(graph: Graph) -> Iterator[Fusion]:
    """A transposed convolution has fewer products, no large tensor, and no scatter."""
    for node in graph.named("conv_general_dilated"):
        (lhs, rhs), params = node.inputs, node.params
        if not (is_float(lhs) and is_float(rhs)):
            continue
        large = before_batching(graph, lhs)
        x = _smallest(graph, large)
        factors = tuple(m // n for n, m in zip(x.aval.shape, large.aval.shape))[-lhs.aval.ndim :]
        spatial = math.prod(factors[axis] for axis in params["dimension_numbers"].lhs_spec[2:])
        if not 1 < spatial == lhs.aval.size // x.aval.size:
            continue
        if x.aval.ndim > lhs.aval.ndim and factors[0] > 1:
            continue
        if _smallest(graph, before_batching(graph, rhs)) is x:  # Then it is not linear in x.
            continue
        if not (reason := _why_taps_stay_apart(node, factors)):
            static = tuple(params.items()), factors
            is_done = graph.replace(node, _upsampled_convolution, static, x, rhs, is_cuda_only=True)
            reason = None if is_done else OTHER_TYPE
        yield fusion(["nearest upsampling", "convolution"], node, x, reason)
