"""Convolutions with few channels a group, depthwise ones above all, by the direct kernels.

A candidate is a tiling, and for a kernel gradient also the number of partial sums.
"""

import functools
import math
from collections.abc import Iterator, Sequence

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.core.gpu import Gpu, hardware_of
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import FLOATS
from jax_cudnn_ops.core.route import Route, first_reason
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.routes.direct_costs import promising_tilings
from jax_cudnn_ops.ops.convolution.routes.direct_tilings import MOST_PHASES, Geometry, Tiling
from jax_cudnn_ops.ops.convolution.routes.kernels import (
    THREADS_A_BLOCK,
    differs_by_neighbours,
    kernel_call,
    programs_fit,
    split_sum,
    takes_large_layer,
)

_NARROW = 4
_WIDEST_SUMMED = 32
_WIDEST = 128
_MOST_TURNS = 8
_MOST_IDLE_TILES = 64
_MOST_FILTER_ELEMENTS = 2**22
_TILINGS_TIMED = {"heuristic": 2, "autotune": 5, "exhaustive": 16}


def suits(problem: Convolution) -> bool:
    """Whether groups are so narrow that tensor cores would mostly multiply padding."""
    narrow, wide = problem.group_widths
    # The channels that one result sums over are read in turn, and must stay in the L1 cache.
    summed = problem.operands[0].shape[1] // problem.groups * (problem.kind != "kernel_gradient")
    grouped = problem.groups > 1 and wide <= _WIDEST_SUMMED
    return grouped or (narrow <= _NARROW and wide <= _WIDEST and summed <= _WIDEST_SUMMED)


def _excels(problem: Convolution) -> bool:
    narrow, wide = problem.group_widths
    single = narrow == problem.operands[0].shape[1] // problem.groups == 1
    return wide <= _NARROW or single


def _refusal(problem: Convolution, options: Options) -> str | None:
    extents = problem.image + problem.output + problem.span + problem.stride + problem.low
    backward = problem.kind == "input_gradient"
    phases = math.prod(s // math.gcd(s, d) for s, d in zip(problem.stride, problem.dilation))
    return first_reason(
        {
            "the direct kernel takes 1 to 3 spatial axes": not 1 <= problem.rank <= 3,
            f"no direct kernel for {problem.dtype}": problem.dtype not in FLOATS,
            "the direct kernel takes few channels a group": not suits(problem),
            "the direct kernel takes no such program": not programs_fit(problem, by_sample=False),
            "the direct kernel pads only with zeros": problem.padding_mode is not None,
            "the direct kernel wants features last where channels are": problem.channels_last
            != problem.features_last,
            "the direct kernel takes axes under 2^28": any(abs(n) >= 2**28 for n in extents),
            "the direct kernel takes a filter under 2^22 elements": problem.filter_tensor.size
            >= _MOST_FILTER_ELEMENTS,
            "most of the direct kernel's tiles would miss the image": backward
            and math.prod(problem.dilation) > _MOST_IDLE_TILES * math.prod(problem.image),
            "the stride is too long for the direct kernel": backward and phases > MOST_PHASES,
        }
    )


def expected_to_win(problem: Convolution, options: Options) -> bool:
    """Whether it is expected to win a grouped layer that is large enough to matter."""
    return takes_large_layer(_refusal, problem, options) and problem.groups > 1 and _excels(problem)


def _describe(problem: Convolution, options: Options, settings: Attributes) -> Call:
    return kernel_call("direct", problem)


def _settings(
    geometry: Geometry, tiling: Tiling, resident: int, options: Options
) -> Iterator[Attributes]:
    """The candidates that share one tiling, and so their code."""
    units, tiles = geometry.units(tiling.lanes), geometry.tiles(tiling.tile)
    across = geometry.across(tiling.lanes)
    settings: Attributes = {
        "TILE": list(tiling.tile),
        "CHUNK": list(tiling.chunk),
        "LANES": list(tiling.lanes),
        "RESIDENT": resident,
        "ACROSS": across,
    }
    along = THREADS_A_BLOCK // across if geometry.summing or across < units else 1
    if geometry.problem.sums and not geometry.summing:
        # Each turn spreads the cost of adding up a block's sums, while there are blocks enough.
        waves = tiles * units // (resident * THREADS_A_BLOCK * geometry.hardware.multiprocessors)
        settings = {**settings, "ALONG": THREADS_A_BLOCK // across}
        settings = {**settings, "TURNS": min(max(waves // 4, 1), _MOST_TURNS)}
        launch = extension.describe_launch(
            ROUTE.call(geometry.problem, options, settings).attributes
        )
        yield {**settings, "workspace": launch.workspace_bytes}
        return
    if not geometry.summing:
        yield {**settings, "ALONG": along}
        return
    blocks = -(-units // across) * geometry.chunks(tiling.chunk)
    capacity = resident * geometry.hardware.multiprocessors
    counts = (
        min(n // blocks, -(-tiles // along)) or 1 for n in (capacity, capacity // 2, 3 * capacity)
    )
    for splits in dict.fromkeys(counts):
        yield {**settings, **split_sum(geometry.problem, splits, options.workspace_limit)}


@functools.lru_cache(256)
def _propose(problem: Convolution, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    geometry = Geometry(problem, hardware_of(gpu))
    is_brief = options.selection == "autotune" and differs_by_neighbours(problem)
    tilings = promising_tilings(geometry, 3 if is_brief else _TILINGS_TIMED[options.selection])
    return [found for tiling in tilings for found in _settings(geometry, *tiling, options)]


def _least_us(problem: Convolution, hardware: DeviceModel) -> float:
    # Taps that see only padding may be skipped.
    taps = math.prod(map(min, problem.window, problem.image))
    products = problem.output_tensor.size * problem.filter_tensor.shape[1] * taps
    return products / hardware.products_a_microsecond


ROUTE = Route(
    "kernel",
    _refusal,
    _describe,
    _propose,
    naming=("TILE", "CHUNK", "LANES"),
    excels=_excels,
    least_us=_least_us,
    gains_from=(
        "activated_first",
        "padded",
        "unfused",
        "in_floats",
        "features_last",
        "other_layout",
    ),
    fuses=("activated_first", "unfused"),
)
