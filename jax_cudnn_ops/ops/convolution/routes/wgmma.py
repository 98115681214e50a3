"""Wide dense convolutions on Hopper, by our wgmma kernels. A candidate is a tiling."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.device_model import H200, DeviceModel
from jax_cudnn_ops.core.gpu import Gpu, oldest_architecture
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import FLOATS
from jax_cudnn_ops.core.route import Route, first_reason
from jax_cudnn_ops.ops.convolution import padding_modes
from jax_cudnn_ops.ops.convolution.cudnn_epilogue import cudnn_epilogue
from jax_cudnn_ops.ops.convolution.problem import NARROW_CHANNELS, Convolution
from jax_cudnn_ops.ops.convolution.rewrites.decomposition import activated_first, is_costly, unfused
from jax_cudnn_ops.ops.convolution.routes.kernels import (
    is_large_layer,
    kernel_call,
    programs_fit,
    takes_large_layer,
)
from jax_cudnn_ops.ops.convolution.routes.wgmma_costs import cudnn_us
from jax_cudnn_ops.ops.convolution.routes.wgmma_tilings import Tiling, ranked_tilings
from jax_cudnn_ops.tuning.variants import Variant

_HOPPER = 90
_FEWEST_NARROW, _FEWEST_WIDE, _WIDTH_STEP = 32, 64, 8
_MOST_TAPS, _MOST_STRIDE, _LONGEST_AXIS = 512, 4, 2**20
_TILINGS_TIMED = {"heuristic": 1, "autotune": 2, "exhaustive": 16}
_FEWEST_US_FOR_A_SECOND_TILING = 100
# As multiples of the other ways' estimated time: where it is worth compiling, where it is worth
# taking a layer from XLA, and where cuDNN need not be timed.
_COMPETITIVE, _AHEAD, _FAR_AHEAD = 1.05, 0.9, 0.8


def _why_unable(problem: Convolution, options: Options) -> str | None:
    narrow, wide = problem.group_widths
    is_float = problem.dtype in FLOATS and problem.result_dtype == problem.dtype
    extents = problem.image + problem.output + problem.span + problem.low
    return first_reason(
        {
            "the wgmma kernels need Hopper": oldest_architecture() != _HOPPER,
            "the wgmma kernels take 1 to 3 spatial axes": not 1 <= problem.rank <= 3,
            "the wgmma kernels take no groups": problem.groups != 1,
            "the wgmma kernels take f16, bf16, and f32 where TF32 is allowed": not (
                is_float and problem.suits_tensor_cores
            ),
            "the wgmma kernels take wide layers": narrow < _FEWEST_NARROW or wide < _FEWEST_WIDE,
            "the wgmma kernels take widths that are multiples of 8": bool(
                narrow % _WIDTH_STEP or wide % _WIDTH_STEP
            ),
            "the wgmma kernels want features last where channels are": problem.channels_last
            != problem.features_last,
            "the wgmma input gradient pads only with zeros": problem.kind == "input_gradient"
            and problem.padding_mode is not None,
            "the wgmma kernels take no such program": not programs_fit(problem, by_sample=False),
            "the window or the stride is too large for the wgmma kernels": (
                math.prod(problem.window) > _MOST_TAPS
                or max(problem.stride, default=1) > _MOST_STRIDE
            ),
            "the tensors are too large for the wgmma kernels": (
                max(map(abs, extents), default=0) >= _LONGEST_AXIS
                or max(tensor.size for tensor in problem.tensors) >= 2**30
            ),
        }
    )


def _describe(problem: Convolution, options: Options, settings: Attributes) -> Call:
    mode = padding_modes.MODES.index(problem.padding_mode)
    return kernel_call("wgmma", problem, PADDING_MODE=mode)


@functools.lru_cache(1024)
def tilings(problem: Convolution, hardware: DeviceModel, workspace_limit: int) -> list[Tiling]:
    constants = ROUTE.call(problem, Options(), {}).attributes
    return ranked_tilings(problem, constants, hardware, workspace_limit)


def _estimated_us(problem: Convolution) -> float:
    """On an H200, so that every process traces alike. There fusing gains least."""
    stored = replace(problem, features_last=problem.channels_last)
    ranked = tilings(stored, H200, Options().workspace_limit)
    return ranked[0].us if ranked else math.inf


def _passes_us(problem: Convolution) -> float:
    steps = tuple(filter(None, (activated_first(problem), unfused(problem))))
    return Variant(problem.bare, steps=steps).overhead_us(H200)


@functools.lru_cache(1024)
def _relative_time(problem: Convolution) -> float:
    """Over that of cuDNN, or of these kernels with XLA's passes around them."""
    # Beside a prologue the epilogue's pass counts too, or 1x1 layers that gain would seem not to.
    fuses_itself = not problem.prologue and cudnn_epilogue(replace(problem, moments=None))
    left = replace(problem, epilogue=None) if fuses_itself else problem
    library = cudnn_us(problem, H200) + _passes_us(left)
    apart = _estimated_us(problem.bare) + _passes_us(problem) if problem.is_fused else math.inf
    return _estimated_us(problem) / min(library, apart)


def _is_competitive(problem: Convolution) -> bool:
    # cuDNN is at its best on 16 bits with channels last, so there a tie is not worth compiling.
    is_at_best = problem.channels_last and not problem.uses_tf32
    return _relative_time(problem) <= (_AHEAD if is_at_best else _COMPETITIVE)


def _is_faster_after_a_pass(problem: Convolution) -> bool:
    """A kernel gradient runs its prologue again for each block of features."""
    # That pass stores a tensor, which a cheap prologue would not repay.
    if problem.kind != "kernel_gradient" or not (problem.prologue and is_costly(problem.prologue)):
        return False
    rest = replace(problem, prologue=None)
    apart = _estimated_us(rest) + _passes_us(problem.without_epilogue)
    return _estimated_us(problem) > _COMPETITIVE * apart


def _refusal(problem: Convolution, options: Options) -> str | None:
    reason = _why_unable(problem, options)
    if reason or options.route != "auto" or options.selection == "exhaustive":
        return reason
    if not is_large_layer(problem, options):
        return "it is too small to repay compiling the wgmma kernels"
    is_faster = _is_competitive(problem) and not _is_faster_after_a_pass(problem)
    return None if is_faster else "the wgmma kernels would be no faster"


def competes(problem: Convolution, options: Options) -> bool:
    """Whether it takes a layer that is large enough to matter, and is expected at least to tie."""
    is_taken = takes_large_layer(_why_unable, problem, options)
    return is_taken and _is_competitive(problem)


def wants_channels_last(problem: Convolution, options: Options) -> bool:
    """Whether the layer is one that these kernels take, or one that usually lies beside those."""
    is_wide = problem.groups == 1 and is_large_layer(problem, options)
    is_wide = is_wide and problem.suits_tensor_cores and problem.group_widths[1] >= _FEWEST_WIDE
    return is_wide and problem.rank > 0 and oldest_architecture() == _HOPPER


def _excels(problem: Convolution) -> bool:
    # With fewer channels half of each product is zeros, so `mma.sync` does as well.
    return problem.group_widths[0] > NARROW_CHANNELS and _is_competitive(problem)


def outdoes_mma(problem: Convolution, options: Options) -> bool:
    """Whether it takes the layer, and is faster on it than the tensor-core kernel."""
    is_wide = problem.group_widths[0] > NARROW_CHANNELS
    return is_wide and takes_large_layer(_why_unable, problem, options)


def expected_to_win(problem: Convolution, options: Options) -> bool:
    """Whether it is expected to win by enough to notice."""
    return outdoes_mma(problem, options) and _relative_time(problem) <= _AHEAD


def is_far_ahead(problem: Convolution, options: Options, added_us: float = 0) -> bool:
    """Whether it is expected to beat cuDNN clearly, even if it takes so much longer."""
    if not expected_to_win(problem, options):
        return False
    return _relative_time(problem) * (1 + added_us / _estimated_us(problem)) < _FAR_AHEAD


def _propose(problem: Convolution, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    if gpu is None or gpu.architecture != _HOPPER:
        return []
    ranked = tilings(problem, gpu.hardware, options.workspace_limit)
    ranked = ranked[: _TILINGS_TIMED[options.selection]]
    if ranked and options.selection == "autotune":
        # Fused, layers of one shape differ by their neighbours, so a model has many more passes.
        is_long = ranked[0].us >= _FEWEST_US_FOR_A_SECOND_TILING
        ranked = ranked[: 1 + (is_long and not problem.is_fused)]
    return [tiling.settings for tiling in ranked]


def _least_us(problem: Convolution, hardware: DeviceModel) -> float:
    return problem.flops / hardware.flops_a_microsecond(2)


ROUTE = Route(
    "wgmma",
    _refusal,
    _describe,
    _propose,
    naming=("SHARES", "STRIP", "BLOCKS", "COLUMNS", "TILE", "RUNS", "FEATURE_BLOCKS"),
    excels=_excels,
    least_us=_least_us,
    gains_from=("activated_first", "unfused", "padded", "as_circular_forward", "features_last"),
    fuses=("activated_first", "padded", "unfused"),
    estimates_fusing=True,
)
