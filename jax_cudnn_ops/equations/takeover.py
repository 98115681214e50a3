"""What `install()` makes of one of lax's equations: Problems to run, or a reason to leave it."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_cudnn_ops.equations.convolution import Recipe, read_convolution
from jax_cudnn_ops.equations.pooling import as_given, as_planes, read_pooling
from jax_cudnn_ops.problem import FLOATS, Convolution, Pooling, Problem
from jax_cudnn_ops.routes import GLOBAL_POOL
from jax_cudnn_ops.routes.tensor_cores import FEW_CHANNELS, NARROW_CHANNELS

Run = Callable[..., Sequence[jax.Array]]

_FAST_GROUP_WIDTHS = (8, 16, 32)
# With fewer than this, the launches around a rewrite cost what it saves.
_FEW_PRODUCTS = 5 * 10**8
# Where more windows than this share each input, a pass of our own costs less than XLA's rereading.
_MOST_REREADS = 7
_MODES = {
    "reduce_window_max": "max",
    "reduce_window_sum": "avg",
    "reduce_window_min": "min",
    "reduce_window": "custom",
}
_SELECTED_KINDS = {"select_and_scatter_add": "gradient", "select_and_gather_add": "tangent"}


@dataclasses.dataclass(frozen=True)
class Takeover:
    problem: Problem  # What the equation computes.
    left: str | None  # Why it stays with XLA, if it does.
    calls: Sequence[Problem]
    # around(runs, *operands), with a function to run each of `calls`.
    around: Callable[..., jax.Array]


def _copies_patches(problem: Convolution) -> bool:
    """Whether it has the shape of `conv_general_dilated_patches`, or of a gradient of that."""
    taps = math.prod(problem.window)
    return taps > 1 and sorted((problem.channels, problem.features)) == [
        problem.groups,
        problem.groups * taps,
    ]


def _xla_does_as_well(recipe: Recipe) -> bool:
    problem = recipe.problem
    narrow, wide = problem.group_widths
    if problem.rank > 2 or problem.low != problem.high or recipe.is_of_transposed_layer:
        return False
    if recipe.is_gradient:
        # There is nothing to fuse, so all but the plainest are taken.
        plain = problem.groups == 1 and problem.span == problem.window
        return plain and narrow >= (FEW_CHANNELS if problem.rank == 2 else NARROW_CHANNELS + 1)
    # A forward pass of ours must make up for the bias and ReLU that XLA would have fused.
    if problem.groups > 1:
        return (narrow == wide and wide in _FAST_GROUP_WIDTHS) or narrow > NARROW_CHANNELS
    return narrow >= FEW_CHANNELS or (wide >= FEW_CHANNELS and problem.products < _FEW_PRODUCTS)


def _why_convolution_stays(recipe: Recipe, operand_dtype: Any) -> str | None:
    if recipe.dtype not in FLOATS or operand_dtype != recipe.dtype:
        return f"install() takes floats of one type, not {operand_dtype} into {recipe.dtype}"
    if recipe.problem.is_symbolic:
        return None
    if _copies_patches(recipe.problem):
        return "it may be copying patches, which must stay exact"
    if _xla_does_as_well(recipe):
        return "XLA runs an ordinary layer as fast, and fuses its bias and ReLU"
    return None


def _convolution(operands: Sequence[Any], result: Any, params: Mapping[str, Any]) -> Takeover:
    lhs, rhs = operands
    recipe = read_convolution(lhs, rhs, result, **params)
    problem = recipe.problem
    if problem.uses_tf32 and problem.groups in (problem.channels, problem.features):
        # XLA filters single channels without tensor cores, and so in full precision.
        problem = replace(problem, precision="highest")

    def around(runs: Sequence[Run], *arrays: jax.Array) -> jax.Array:
        return recipe.follow(lambda *pair: runs[0](*pair)[0], *arrays)

    return Takeover(problem, _why_convolution_stays(recipe, lhs.dtype), [problem], around)


def _why_pooling_stays(problem: Pooling, params: Mapping[str, Any]) -> str | None:
    if problem.mode not in ("max", "avg") or problem.dtype not in FLOATS:
        return "install() takes maxima and sums of floats"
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
        return "XLA pools windows that barely overlap as fast, and fuses them"
    return None


def _pooling(
    name: str, operands: Sequence[Any], result: Any, params: Mapping[str, Any]
) -> Takeover:
    kind = _SELECTED_KINDS.get(name, "forward")
    mode = _MODES.get(name) or ("max" if params["select_prim"].name == "ge" else "min")
    image, output = (operands[-1], operands[0]) if kind == "gradient" else (operands[0], result)
    forward = read_pooling(mode, image, output, **params)
    problem = replace(forward, kind=kind)
    # A maximum and its gradient make the same call to find the winners, so that XLA can merge them.
    first = replace(forward, kind="argmax", selects_as_lax=True) if mode == "max" else forward

    def around(runs: Sequence[Run], *arrays: jax.Array) -> jax.Array:
        value, *taps = runs[0](as_planes(problem, arrays[-1], problem.image))
        if kind == "gradient":
            (value,) = runs[1](*taps, as_planes(problem, arrays[0], problem.output))
        return as_given(problem, value, result.shape)

    calls = [first, problem] if kind == "gradient" else [first]
    return Takeover(problem, _why_pooling_stays(problem, params), calls, around)


def takeover_of(
    name: str, operands: Sequence[Any], results: Sequence[Any], params: Mapping[str, Any]
) -> Takeover | None:
    """Takes a primitive's name and abstract values. None unless it convolves or pools."""
    if name == "conv_general_dilated":
        takeover = _convolution(operands, results[0], params)
    elif name in _MODES or name in _SELECTED_KINDS:
        takeover = _pooling(name, operands, results[0], params)
    else:
        return None
    if any(
        a.sharding.spec.unreduced or a.manual_axis_type.unreduced for a in (*operands, *results)
    ):
        return replace(takeover, left="it works on unreduced partial sums")
    if any(aval.memory_space != jax.memory.Space.Device for aval in operands):
        return replace(takeover, left="an operand is in host memory")
    return takeover
