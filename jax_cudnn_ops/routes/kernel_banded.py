"""Large depthwise windows on tensor cores, by csrc/kernels/banded*.cu. A candidate is a tile."""

import math
from collections.abc import Sequence

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import Attributes, Call
from jax_cudnn_ops.gpu import Gpu
from jax_cudnn_ops.problem import Convolution
from jax_cudnn_ops.routes.own_kernels import (
    MULTIPROCESSORS,
    THREADS_A_BLOCK,
    convolution_constants,
    split_sum,
)
from jax_cudnn_ops.routes.route import Route, first_reason

_FEWEST_TAPS = 49
_BEST_FROM_TAPS = 225
_LONGEST_SIDE = 63
_BYTES_A_MICROSECOND = 2e6  # More than this kernel has reached on an H100.
_WARPS = THREADS_A_BLOCK // 32
_SHARED_BYTES = 48 * 1024
_MOST_SUMS = 100
_MOST_BLOCKS = 2**22


def _suits(problem: Convolution) -> bool:
    return (
        problem.dtype in ("float16", "bfloat16")
        and problem.rank == 2
        and problem.groups == problem.channels == problem.features
        and problem.stride == problem.dilation == (1, 1)
        and math.prod(problem.window) >= _FEWEST_TAPS
        and max(problem.window) <= _LONGEST_SIDE
    )


def _refusal(problem: Convolution, options: Options) -> str | None:
    return first_reason(
        {
            "the banded kernel takes large 16-bit depthwise windows": not _suits(problem),
            "the banded kernel is channels-first": problem.channels_last,
            "the banded kernel has no input gradient": problem.kind == "input_gradient",
            "the banded kernel gradient would read past the last window": problem.kind
            == "kernel_gradient"
            and min(problem.overhang, default=0) < 0,
            "the banded kernel has no epilogue": problem.has_epilogue,
            "the banded kernel takes a filter under 2^22 elements": problem.filter_tensor.size
            >= _MOST_BLOCKS,
            "the banded kernel takes axes under 2^26": any(
                abs(n) >= 2**26 for n in problem.image + problem.output + problem.low
            ),
        }
    )


def _describe(problem: Convolution, options: Options, settings: Attributes) -> Call:
    kernel = "banded" if problem.kind == "forward" else "banded_gradient"
    return Call("kernel", {"kernel": kernel, **convolution_constants(problem)})


def _settings(problem: Convolution, options: Options, bands: int, blocks: int) -> Attributes | None:
    (height, width), (window_height, window_width) = problem.output, problem.window
    reach = -(-(-problem.low[1] % 8 + window_width + 7) // 8)
    row_bytes = 16 * (blocks + reach + 1)
    tiles = problem.batch * -(-height // (16 * bands)) * -(-width // (8 * blocks))
    settings: Attributes = {"BANDS": bands, "BLOCKS": blocks}
    if problem.kind == "forward":
        tiles_a_block = _WARPS // bands
        shared = tiles_a_block * (16 * bands + window_height) * row_bytes
        grid = problem.groups * -(-tiles // tiles_a_block)
        fits = shared + 32 * window_height * (reach + 1) <= _SHARED_BYTES and grid <= _MOST_BLOCKS
        return {**settings, "threads": grid * THREADS_A_BLOCK} if fits else None
    chunks = -(-window_height // (_WARPS * (_MOST_SUMS // (4 * (reach + 1)))))
    grid = problem.groups * chunks
    splits = min(12 * MULTIPROCESSORS // grid, tiles)
    launch = split_sum(problem, grid, splits, options.workspace_limit)
    rows = -(-window_height // (_WARPS * chunks))
    return {**settings, "ROWS": rows, **launch}


def _candidates(problem: Convolution, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    if gpu is None or gpu.architecture < 80:
        return []
    height, width = problem.output
    bands = [n for n in (2, 4, 1) if n == 1 or 8 * n < height][:2]
    # As wide as registers allow, or half that, with the row cut evenly.
    widths = {-(-width // (8 * -(-width // (8 * most)))) for most in (8, 4)}
    tiles = [(n, blocks) for n in bands for blocks in sorted(widths, reverse=True)]
    return [found for tile in tiles if (found := _settings(problem, options, *tile))]


ROUTE = Route(
    "banded",
    Convolution,
    _refusal,
    _describe,
    _candidates,
    excels=lambda problem: _suits(problem) and math.prod(problem.window) >= _BEST_FROM_TAPS,
    least_us=lambda problem: sum(t.nbytes for t in problem.tensors) / _BYTES_A_MICROSECOND,
    gains_from=("unfused", "as_forward", "other_layout"),
    adds_zeros=True,
    version=2,
)
