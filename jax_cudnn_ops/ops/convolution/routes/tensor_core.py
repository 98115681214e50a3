"""Narrow dense and grouped convolutions, by our tensor-core kernels. A candidate is a tiling."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.device_model import H100, DeviceModel
from jax_cudnn_ops.core.gpu import Gpu, oldest_architecture
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import FLOATS
from jax_cudnn_ops.core.route import Route, first_reason
from jax_cudnn_ops.ops.convolution import padding_modes
from jax_cudnn_ops.ops.convolution.cudnn_epilogue import cudnn_epilogue
from jax_cudnn_ops.ops.convolution.problem import FEW_CHANNELS, Convolution
from jax_cudnn_ops.ops.convolution.rewrites.decomposition import wholly_unfused
from jax_cudnn_ops.ops.convolution.routes import wgmma
from jax_cudnn_ops.ops.convolution.routes.kernels import (
    differs_by_neighbours,
    is_too_long_for_cudnn,
    kernel_call,
    programs_fit,
    takes_large_layer,
)
from jax_cudnn_ops.ops.convolution.routes.tensor_core_costs import (
    Tiling,
    estimated_us,
    promising_tilings,
)

_OLDEST_ARCHITECTURE = 80
_MOST_NARROW, _MOST_WIDE = 128, 256
_MOST_PHASES, _MOST_TAPS = 64, 512
_MOST_FILTER_ELEMENTS = 2**24
_LEAST_CLOCKS_A_PRODUCT = 1.45  # Of a multiprocessor, by mma.sync.
_USUAL_SLOWDOWN, _CUDNN_SHARE_OF_PEAK = 2.0, 0.7  # The first is over that least time.
_TILINGS_TIMED = {"heuristic": 1, "autotune": 6, "exhaustive": 16}
# Under "autotune", a pass gets one for so much of its time, and at least two. Each takes a second
# to compile, and those after the second save about 5% together.
_MICROSECONDS_A_TILING = 15
# A model has many passes that fuse a norm or a derivative, and there the second saves about 2%.
_FEWEST_US_FOR_A_SECOND_TILING = 150


def _suits(problem: Convolution) -> bool:
    narrow, wide = problem.group_widths
    if is_too_long_for_cudnn(problem) and narrow >= FEW_CHANNELS:
        return True
    return narrow <= _MOST_NARROW and FEW_CHANNELS <= wide <= _MOST_WIDE


def _is_faster_fused(problem: Convolution) -> bool:
    """By estimate, than cuDNN on the bare layer with XLA's passes around it."""

    def moving_us(nbytes: int) -> float:
        return nbytes / H100.memory_bytes_a_microsecond

    step = wholly_unfused(problem)
    peak = H100.flops_a_microsecond(jnp.dtype(problem.dtype).itemsize)
    unfused = max(moving_us(problem.bare.nbytes), problem.flops / (_CUDNN_SHARE_OF_PEAK * peak))
    unfused += step.traffic / H100.copied_bytes_a_microsecond if step else 0
    return max(moving_us(problem.nbytes), _USUAL_SLOWDOWN * _least_us(problem, H100)) < unfused


def _excels(problem: Convolution) -> bool:
    narrow, wide = problem.group_widths
    is_summing, strides = problem.kind == "kernel_gradient", math.prod(problem.stride)
    if narrow < FEW_CHANNELS:  # With a stride, space to depth fills the tensor cores better.
        return narrow > 1 and strides == 1 and problem.groups == 1
    if problem.prologue or cudnn_epilogue(problem) is None:
        return _is_faster_fused(problem) or _excels(problem.bare)
    if not is_summing and (math.prod(problem.window) == 1 or (strides > 4 and wide > 32)):
        return False
    # cuDNN transposes for its TF32 kernel gradients, and for anything channels-first.
    transposes = (is_summing and problem.uses_tf32) or not problem.channels_last
    return wide <= 64 and (narrow <= 48 or transposes)


def _yields_to_wgmma(problem: Convolution, options: Options) -> bool:
    if options.selection == "exhaustive" or not wgmma.outdoes_mma(problem, options):
        return False
    # Where those kernels stand back for cuDNN, so does this one, unless it is known to win.
    beats_cudnn = problem.group_widths[1] <= 64 and _excels(problem)
    if beats_cudnn and math.prod(problem.window) == 1:  # Their products are too few to gain.
        return False
    return not beats_cudnn or any(wgmma.competes(p, options) for p in (problem, problem.bare))


def _refusal(problem: Convolution, options: Options) -> str | None:
    extents = problem.image + problem.output + problem.span + problem.stride + problem.low
    phases = math.prod(problem.stride) if problem.kind == "input_gradient" else 1
    is_float = problem.dtype in FLOATS and problem.result_dtype == problem.dtype
    return first_reason(
        {
            "the tensor-core kernel takes 1 to 3 spatial axes": not 1 <= problem.rank <= 3,
            "the tensor-core kernel takes f16, bf16 and TF32, and nothing depthwise": not (
                is_float and problem.suits_tensor_cores
            ),
            "the tensor-core kernel takes narrow groups": not _suits(problem),
            "the tensor-core kernel wants features last where channels are": problem.channels_last
            != problem.features_last,
            "the tensor-core input gradient pads only with zeros": problem.kind == "input_gradient"
            and problem.padding_mode is not None,
            "the tensor-core kernel takes no such program": not programs_fit(problem),
            "the tensor-core kernel takes axes under 2^24": any(abs(n) >= 2**24 for n in extents),
            "the filter is too large for the tensor-core kernel": problem.filter_tensor.size
            >= _MOST_FILTER_ELEMENTS
            or math.prod(problem.window) > _MOST_TAPS,
            "the stride is too long for the tensor-core kernel": phases > _MOST_PHASES,
            "the wgmma kernels are faster": _yields_to_wgmma(problem, options),
            "it is too small to repay compiling the tensor-core kernel": problem.is_tiny
            and (options.route, options.selection) in (("auto", "autotune"), ("auto", "heuristic")),
        }
    )


def competes(problem: Convolution, options: Options) -> bool:
    """Whether it takes a layer that is large enough to matter, and is expected at least to tie."""
    if not takes_large_layer(_refusal, problem, options):
        return False
    if oldest_architecture() < _OLDEST_ARCHITECTURE:
        return False
    narrow, wide = problem.group_widths
    if problem.padding_mode:  # cuDNN needs a padded copy, which makes up for its faster products.
        return wide <= 128
    return (narrow >= FEW_CHANNELS and wide <= 64) or _excels(problem)


def expected_to_win(problem: Convolution, options: Options) -> bool:
    """Whether it is expected to win by enough to notice."""
    return competes(problem, options) and _excels(problem)


def is_far_ahead(problem: Convolution) -> bool:
    """Whether it is expected to beat cuDNN by more than a pass over the result."""
    narrow, wide = problem.group_widths
    return problem.groups == 1 and narrow <= 16 and wide <= 32


def _describe(problem: Convolution, options: Options, settings: Attributes) -> Call:
    mode = padding_modes.MODES.index(problem.padding_mode)
    return kernel_call("tensor_core", problem, PADDING_MODE=mode)


def _within_limit(problem: Convolution, options: Options, tiling: Tiling) -> Attributes:
    """Its settings and workspace, with fewer partial sums if those would outgrow the limit."""

    def workspace(splits: int) -> int:
        call = ROUTE.call(problem, options, {**settings, "scalars": [splits]})
        return extension.describe_launch(call.attributes).workspace_bytes

    settings, splits = tiling.settings, tiling.splits
    if problem.kind == "kernel_gradient":
        splits = max(min(splits, options.workspace_limit // workspace(1)), 1)
    return {**settings, "scalars": [splits], "workspace": workspace(splits)}


@functools.lru_cache(256)
def _propose(problem: Convolution, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    if gpu is None or gpu.architecture < _OLDEST_ARCHITECTURE:
        return []
    tilings = promising_tilings(problem, gpu.hardware, _TILINGS_TIMED[options.selection])
    if tilings and options.selection == "autotune":
        us = estimated_us(problem, gpu.hardware, tilings[0])
        count = max(round(us / _MICROSECONDS_A_TILING), 2)
        if differs_by_neighbours(problem):
            count = 1 + (us >= _FEWEST_US_FOR_A_SECOND_TILING)
        tilings = tilings[:count]
    return [_within_limit(problem, options, tiling) for tiling in tilings]


def _least_us(problem: Convolution, hardware: DeviceModel) -> float:
    # One instruction multiplies 16 by 8 by 32 bytes. Fewer than 8 channels are padded.
    padding = max(FEW_CHANNELS / problem.group_widths[0], 1)
    instructions = problem.products * padding * jnp.dtype(problem.dtype).itemsize / (16 * 8 * 32)
    rate = hardware.multiprocessors * hardware.clocks_a_microsecond / _LEAST_CLOCKS_A_PRODUCT
    return instructions * hardware.clocks_an_mma / rate


ROUTE = Route(
    "tensor_core",
    _refusal,
    _describe,
    _propose,
    naming=("TILE", "ROWS", "WARPS", "STAGES"),
    excels=_excels,
    least_us=_least_us,
    gains_from=(
        "activated_first",
        "unfused",
        "padded",
        "as_circular_forward",
        "space_to_depth",
        "features_last",
    ),
    fuses=("activated_first", "padded", "unfused"),
)
