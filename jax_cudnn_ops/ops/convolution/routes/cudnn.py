"""Convolutions on cuDNN's graph API. A candidate is an engine with its knobs."""

import math
from collections.abc import Sequence
from typing import Any, cast

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.cudnn import lift_shape
from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.core.errors import refusable
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import FLOATS, lift
from jax_cudnn_ops.core.route import Origin, Route, first_reason
from jax_cudnn_ops.ops.convolution.cudnn_epilogue import cudnn_epilogue
from jax_cudnn_ops.ops.convolution.problem import FEW_CHANNELS, Convolution
from jax_cudnn_ops.ops.convolution.routes import direct, wgmma, wgmma_costs

_BEST_ALIGNMENT = 16
_LONGEST_AXIS = 2**30  # Engine 0 counts positions in 32 bits, and then reads out of bounds.
_MANY_GROUPS = 1000
# With under 8 channels or features, its engines reach at most this many times our kernels' rate.
_FEW_CHANNEL_RATE = 40 / 22
_LEAST_SHARE_OF_ESTIMATE = 0.8  # On a wide layer.


def _refusal(problem: Convolution, options: Options) -> str | None:
    int8 = problem.dtype == "int8" and problem.result_dtype != "int8"
    pads = zip(problem.low + problem.high, problem.span * 2)
    padded = map(sum, zip(problem.image, problem.low, problem.high))
    return first_reason(
        {
            f"cuDNN takes 1 to 3 spatial axes, not {problem.rank}": not 1 <= problem.rank <= 3,
            f"cuDNN has no convolution for {problem.dtype}": not (problem.dtype in FLOATS or int8),
            "cuDNN's int8 convolution is forward and channels-last only": int8
            and not (problem.kind == "forward" and problem.channels_last),
            "cuDNN takes axes under 2^30": any(size >= _LONGEST_AXIS for size in padded),
            "cuDNN pads only with zeros": problem.padding_mode is not None,
            "cuDNN has no such epilogue": cudnn_epilogue(problem) is None,
            "cuDNN takes no prologue": problem.prologue is not None,
            "cuDNN wants the filter's features first": problem.features_last,
            "cuDNN takes no padding that is negative or as wide as the window": not all(
                0 <= pad < span for pad, span in pads
            ),
        }
    )


def _describe(problem: Convolution, options: Options, settings: Attributes) -> Call:
    slice_bytes = [tensor.nbytes for tensor in problem.tensors] if problem.sliced else []
    attributes: Attributes = {
        "kind": problem.kind,
        "dtype": problem.dtype,
        "result_dtype": problem.result_dtype,
        "channels_last": int(problem.channels_last),
        "image": lift_shape(problem.image_tensor.shape),
        "filter": lift_shape(problem.filter_tensor.shape),
        "output": lift_shape(problem.output_tensor.shape),
        "stride": lift(problem.stride, 2, 1),
        "dilation": lift(problem.dilation, 2, 1),
        "low": lift(problem.low, 2, 0),
        "high": lift(problem.high, 2, 0),
        "alignment": math.gcd(_BEST_ALIGNMENT, *slice_bytes),
        **(cudnn_epilogue(problem) or {}),
        # With these the handler can choose again, on another GPU or cuDNN version.
        "tf32": int(problem.uses_tf32),
        "deterministic": int(bool(options.deterministic)),
        "allow_inexact": int(options.allow_inexact),
    }
    return Call("convolution", attributes)


def _propose(problem: Convolution, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    if gpu is None and problem.dtype == "int8":
        return []  # Many int8 problems have no exact engine, and only a GPU can tell which.
    if gpu is None:
        # The handler will pick an engine. This is room for one that copies every tensor.
        copies = 2 * sum(tensor.nbytes for tensor in problem.tensors) + 2**24
        return [{"workspace": min(copies, options.workspace_limit)}]
    attributes = _describe(problem, options, {}).attributes
    engines: list[extension.Engine] = []
    with refusable():  # cuDNN may reject the graph itself.
        engines = extension.rank_engines(gpu.ordinal, attributes, options.selection == "exhaustive")
    if options.selection == "autotune":
        engines = _worth_timing(problem, options, engines)
    stamp = [gpu.cudnn_version, gpu.architecture]
    return [
        {"engine": e.id, "knobs": e.knobs, "compiles": int(e.compiles_at_run_time), "stamp": stamp}
        for e in engines
    ]


def _worth_timing(
    problem: Convolution, options: Options, engines: list[extension.Engine]
) -> list[extension.Engine]:
    """Compiling takes a second, so keeps one engine that does, and only where it may win."""
    precompiled = [engine for engine in engines if not engine.compiles_at_run_time]
    first = next((engine for engine in engines if engine.compiles_at_run_time), None)
    if not precompiled or first is None:
        return precompiled or engines[:2]
    if options.route == "auto" and problem.groups > 1 and direct.suits(problem):
        return precompiled  # Our own kernel beats those that compile.
    better_as_forward = (problem.kind, set(problem.stride)) == ("input_gradient", {1})
    if not problem.channels_last or (problem.is_depthwise and better_as_forward):
        return precompiled
    if problem.is_depthwise and first is engines[0]:
        return [first, precompiled[0]]  # The second is there in case the first is wrong.
    # The best precompiled engines lack dilation and wide groups.
    wide_groups = problem.groups > 1 and problem.channels >= 16 * problem.groups
    if first is engines[0] or wide_groups or problem.span != problem.window:
        return [engine for engine in engines if engine is first or not engine.compiles_at_run_time]
    return precompiled


def _origin(settings: Attributes) -> Origin:
    return Origin.LIBRARY_JIT if settings.get("compiles") else Origin.PRECOMPILED


def _is_current(call: Call, gpu: Gpu) -> bool:
    stamp, stored = [gpu.cudnn_version, gpu.architecture], cast(Any, call.attributes)
    numbers = stored["engine"], *stored["knobs"]
    if stored["stamp"] != stamp or not all(isinstance(number, int) for number in numbers):
        raise ValueError("it names no engine of this cuDNN")
    return not extension.is_blocked(call.attributes, gpu.cudnn_version)


def _least_us(problem: Convolution, hardware: DeviceModel) -> float:
    if problem.groups >= _MANY_GROUPS and direct.suits(problem):
        # Most engines launch once a group, and recording so many launches takes seconds.
        return problem.groups * hardware.launch_microseconds
    if wgmma.competes(problem, Options()):
        return _LEAST_SHARE_OF_ESTIMATE * wgmma_costs.cudnn_us(problem, hardware)
    few_channels = problem.groups == 1 and problem.group_widths[0] < FEW_CHANNELS
    return few_channels * problem.products / (_FEW_CHANNEL_RATE * hardware.products_a_microsecond)


ROUTE = Route(
    "cudnn",
    _refusal,
    _describe,
    _propose,
    origin=_origin,
    naming=("engine",),
    is_current=_is_current,
    least_us=_least_us,
    is_general=True,
)
