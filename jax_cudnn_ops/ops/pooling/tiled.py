"""Pooling by csrc/kernels/pooling/pooling.cu. A candidate is the tile that a thread owns."""

import math
from collections.abc import Sequence

from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.kernels import index_type, widest_lanes, window_constants
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import FLOATS, lift
from jax_cudnn_ops.core.route import Route, first_reason
from jax_cudnn_ops.ops.pooling.problem import Pooling

_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
# More accumulators than this, and a thread's registers cost more than the loads they save.
_MOST_ACCUMULATORS = 64
# Beyond this many unrolled updates, a tile takes seconds to compile and gains nothing.
_MOST_UPDATES = 1600


def _refusal(problem: Pooling, options: Options) -> str | None:
    extents = problem.image + problem.span + problem.low + problem.high + problem.stride
    return first_reason(
        {
            f"no pooling kernel for {problem.dtype}": problem.dtype not in FLOATS + _INTEGERS,
            "the pooling kernel finds winners by tap": problem.by_value,
            f"the pooling kernel takes up to 3 spatial axes, not {problem.rank}": problem.rank > 3,
            "the pooling kernel takes axes under 2^28": max(extents) >= 2**28,
        }
    )


def _inner(problem: Pooling) -> int:
    return problem.channels if problem.channels_last else 1


def _fixed_divisor(problem: Pooling) -> int:
    """The divisor that every window shares, or 0."""
    reach = problem.high if problem.count_padding else (0,) * problem.rank
    whole_windows = (
        not problem.adaptive
        and all(overhang <= most for overhang, most in zip(problem.overhang, reach))
        and (problem.count_padding or not any(problem.low))
    )
    return problem.divisor or (math.prod(problem.window) if whole_windows else 0)


def _describe(problem: Pooling, options: Options, settings: Attributes) -> Call:
    backward = problem.kind == "gradient"
    reductions = {"forward": "maximum", "argmax": "argmax"}
    reduction = "average" if problem.mode == "avg" else reductions.get(problem.kind, "selection")
    outer = problem.batch * problem.channels // _inner(problem)
    attributes: Attributes = {
        "kernel": "pooling",
        "ELEMENT": problem.dtype,
        "TAP": problem.taps_tensor.dtype,
        "INDEX": index_type(problem),
        "REDUCTION": reduction,
        "BACKWARD": int(backward),
        "TAPS_IN": int(reduction == "selection"),
        "TAPS_OUT": int(reduction == "argmax"),
        "OUTER": outer,
        "INNER": _inner(problem),
        **window_constants(problem),
        "HIGH": lift(problem.high, 3, 0),
        "ADAPTIVE": int(problem.adaptive),
        "COUNT_PADDING": int(problem.count_padding),
        "DIVISOR": _fixed_divisor(problem),
        **({"SELECTS_AS_LAX": 1} if problem.selects_as_lax else {}),
    }
    return Call("kernel", attributes)


def _propose(problem: Pooling, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    widest = widest_lanes(_inner(problem), problem.dtype, problem.taps_tensor.dtype)
    # Backward, a tile of whole strides meets the same taps everywhere, which then fold away.
    depth, height, width = lift(problem.stride if problem.kind == "gradient" else (), 3, 1)
    overlapping = any(k > s for k, s in zip(problem.window, problem.stride))
    # Larger tiles share loads where windows overlap, and widen the stores of narrow data.
    if problem.adaptive or problem.span != problem.window:
        growths = [(1, 1)]
    elif widest == 1:
        growths = [(2, 2), (4, 1), (1, 4), (1, 2), (1, 1)]
    elif overlapping:
        growths = [(2, 2), (1, 2), (1, 1), (2, 4), (4, 4)]
    else:
        growths = [(1, 1), (1, 2)]

    updates = math.prod(problem.window) / (depth * height * width)
    if problem.mode == "max" and problem.kind != "gradient":
        updates *= 4  # Two comparisons and two selections.
    candidates: list[Attributes] = []
    for rows, columns in growths:
        tile = [depth, height * (rows if problem.rank > 1 else 1), width * columns]
        lanes = widest
        if math.prod(tile) * lanes > _MOST_ACCUMULATORS:
            lanes = max(widest // 2, 1)
        candidate: Attributes = {"TILE": tile, "LANES": lanes}
        accumulators = math.prod(tile) * lanes
        affordable = accumulators * updates <= _MOST_UPDATES or (rows, columns) == (1, 1)
        if accumulators <= _MOST_ACCUMULATORS and affordable and candidate not in candidates:
            candidates.append(candidate)
    return candidates or [{"TILE": [1, 1, 1], "LANES": widest}]


ROUTE = Route(
    "kernel", _refusal, _describe, _propose, naming=("TILE", "LANES"), first_release_number=1
)
