"""Which of lax's windowed reductions `install()` takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_cudnn_ops.adoption.replacement import Replacement, Run
from jax_cudnn_ops.core.arrays import widened
from jax_cudnn_ops.core.problem import FLOATS, HALVES
from jax_cudnn_ops.ops.pooling import GLOBAL_POOL
from jax_cudnn_ops.ops.pooling.equation import as_given, as_planes, read_pooling
from jax_cudnn_ops.ops.pooling.problem import Pooling

# Where more windows than this share each input, a pass of our own costs less than XLA's rereading.
_MOST_REREADS = 7
_MODES = {
    "reduce_window_max": "max",
    "reduce_window_sum": "avg",
    "reduce_window_min": "min",
    "reduce_window": "custom",
}
GRADIENT = "select_and_scatter_add"
_SELECTED_KINDS = {GRADIENT: "gradient", "select_and_gather_add": "tangent"}
PRIMITIVES = (*_MODES, *_SELECTED_KINDS)
FUSES = "XLA pools windows that barely overlap as fast, and fuses them"


def _why_pooling_stays(problem: Pooling, params: Mapping[str, Any]) -> str | None:
    if problem.mode not in ("max", "min", "avg") or problem.dtype not in FLOATS:
        return "install() takes maxima, minima and sums of floats"
    if problem.kind == "tangent":
        return "XLA fuses this forward-mode derivative"
    if problem.is_symbolic:
        return None
    if problem.rank == 0:
        return "its window is a single element"
    if set(params.get("base_dilation", ())) - {1} or min(problem.low + problem.high) < 0:
        return "no pooling kernel takes base dilation or negative padding"
    if problem.is_global:
        return GLOBAL_POOL
    axes = zip(problem.window, problem.image, problem.low, problem.high)
    if any(k == n > 1 and {low, high} == {0, k - 1} for k, n, low, high in axes):
        return "XLA has its own way with running sums and maxima"
    rereads = math.prod(problem.window) / math.prod(problem.stride)
    if problem.kind == "forward" and rereads <= _MOST_REREADS:
        return FUSES
    return None


def replace_pooling(
    primitive: Any, operands: Sequence[Any], result: Any, params: Mapping[str, Any]
) -> Replacement:
    name = primitive.name
    kind = _SELECTED_KINDS.get(name, "forward")
    mode = _MODES.get(name) or ("max" if params["select_prim"].name == "ge" else "min")
    image, output = (operands[-1], operands[0]) if kind == "gradient" else (operands[0], result)
    forward = read_pooling(mode, image, output, **params)
    problem = replace(forward, kind=kind)
    # A maximum and its gradient make the same call to find the winners, so that XLA can merge them.
    winners = replace(forward, kind="argmax", mode="max", selects_as_lax=True)
    first = forward if mode == "avg" else replace(winners, negated=mode == "min")

    def around(runs: Sequence[Run], *arrays: jax.Array) -> jax.Array:
        value, *taps = runs[0](as_planes(problem, arrays[-1], problem.image))
        if kind == "gradient":
            (value,) = runs[1](*taps, as_planes(problem, arrays[0], problem.output))
        return as_given(problem, value, result.shape)

    def in_float32(*arrays: jax.Array) -> jax.Array:
        return primitive.bind(*map(widened, arrays), **params).astype(result.dtype)

    calls = [first, replace(problem, mode="max")] if kind == "gradient" else [first]
    # XLA would add in 16 bits: a window's elements, or the gradients of windows that overlap.
    is_sum = mode == "avg" or (kind == "gradient" and problem.window != problem.stride)
    fallback = in_float32 if is_sum and problem.dtype in HALVES else None
    left, merges_axes = _why_pooling_stays(problem, params), image.ndim > problem.rank + 2
    return Replacement(problem, left, calls, around, fallback, merges_axes=merges_axes)
