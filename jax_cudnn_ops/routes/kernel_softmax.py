"""Softmax along a short, strided axis, by csrc/kernels/softmax.cu."""

from collections.abc import Sequence
from typing import cast

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import Attributes, Call
from jax_cudnn_ops.gpu import Gpu
from jax_cudnn_ops.problem import FLOATS, SameShape
from jax_cudnn_ops.routes.own_kernels import index_type, widest_lanes
from jax_cudnn_ops.routes.route import Route, first_reason

_MOST_VALUES_A_THREAD = 64
_WARP = 32


def suits(problem: SameShape) -> bool:
    """Whether a column fits in registers, and a warp's columns are neighbours in memory."""
    _, length, inner = problem.around_axis
    return length <= _MOST_VALUES_A_THREAD and inner >= _WARP


def _refusal(problem: SameShape, options: Options) -> str | None:
    return first_reason(
        {
            f"no kernel for {problem.op}": problem.function not in ("softmax", "log_softmax")
            or problem.kind == "tangent",
            f"no softmax kernel for {problem.dtype}": problem.dtype not in FLOATS,
            "the softmax kernel takes a short, strided axis": not suits(problem),
        }
    )


def _describe(problem: SameShape, options: Options, settings: Attributes) -> Call:
    outer, length, inner = problem.around_axis
    attributes: Attributes = {
        "kernel": "softmax",
        "threads": outer * inner // cast(int, settings["LANES"]),
        "ELEMENT": problem.dtype,
        "INDEX": index_type(problem),
        "LOG": int(problem.function == "log_softmax"),
        "BACKWARD": int(problem.kind == "gradient"),
        "OUTER": outer,
        "LENGTH": length,
        "INNER": inner,
    }
    return Call("kernel", attributes)


def _candidates(problem: SameShape, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    _, length, inner = problem.around_axis
    widest = widest_lanes(inner, problem.dtype)
    widths = [n for n in (4, 2, 1) if n <= widest and n * length <= _MOST_VALUES_A_THREAD]
    return [{"LANES": lanes} for lanes in widths]


ROUTE = Route("kernel", SameShape, _refusal, _describe, _candidates)
