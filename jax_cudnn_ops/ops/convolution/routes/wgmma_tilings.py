"""The tilings of the wgmma kernels, ranked by estimate. Their layout.h has the terms."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Attributes
from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.core.errors import refusable
from jax_cudnn_ops.core.problem import lift
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.routes import wgmma_costs as costs
from jax_cudnn_ops.ops.convolution.routes.wgmma_costs import CHUNK

_STRIPS = (16, 32, 64)
_FEWEST_FILTER_STAGES, _USUAL_FILTER_STAGES, _MOST_FILTER_STAGES = 4, 8, 18
_MOST_KEPT_SUMS = 3  # Of a kernel gradient's program, by each thread.
_FEWEST_ADDED_COLUMNS = 48  # Of partial filters, by one block.
_ADDED_BYTES_A_CLOCK = 16  # Of partial filters, by one multiprocessor.


class Tiling(NamedTuple):
    us: float
    settings: Attributes


class _Launcher(NamedTuple):
    constants: Attributes  # The call's others.
    hardware: DeviceModel

    def __call__(self, settings: Attributes) -> extension.Launch | None:
        """The launch, or None if the kernel or shared memory cannot take those settings."""
        with refusable():
            launch = extension.describe_launch({**self.constants, **settings})
            return launch if launch.shared_bytes <= self.hardware.shared_bytes else None
        return None


def _halos(problem: Convolution) -> Iterator[tuple[dict[str, Any], int]]:
    """The ways to cut an image and to share halos, each with its number of tap groups."""
    window, stride, dilation = (
        lift(each, 3, 1) for each in (problem.window, problem.stride, problem.dilation)
    )
    is_backward = problem.kind == "input_gradient"
    width = -(-problem.image[-1] // stride[2]) if is_backward else problem.output[-1]
    # A few neighbouring taps always gain by sharing.
    ways = (
        [0] if k == 1 else [1] if s == d == 1 and k <= 7 else [0, 1]
        for k, s, d in zip(window[1:], stride[1:], dilation[1:])
    )
    for shares in itertools.product([0], *ways):
        axes = zip(shares, window, stride, dilation)
        groups = math.prod(min(s // math.gcd(s, d), k) if own else k for own, k, s, d in axes)
        counts = {1, *(-(-width // strip) for strip in _STRIPS if shares[1])}
        for count in sorted(counts):
            yield {"SHARES": list(shares), "STRIP": -(-width // count)}, groups


def _gathering(problem: Convolution, launch_of: _Launcher) -> Iterator[Tiling]:
    hardware, results = launch_of.hardware, problem.results[0].shape[1]
    cores = hardware.multiprocessors
    # The widest tiles leave too few registers for full-size operands.
    has_operands = any(map(costs.full_operands, (problem.prologue, problem.epilogue)))
    is_loading = has_operands or (problem.prologue and math.prod(problem.window) == 1)
    for (halo, groups), blocks, columns in itertools.product(
        _halos(problem), (1, 2)[: 1 + (results > CHUNK)], (256, 192, 128)[bool(is_loading) :]
    ):
        settings = {**halo, "BLOCKS": blocks, "COLUMNS": columns, "scalars": [cores]}
        settings |= {"STAGES": 2, "FILTER_STAGES": _FEWEST_FILTER_STAGES, "OPERAND_STAGES": 0}
        if not (launch := launch_of(settings)):
            continue
        staged = problem.epilogue and launch_of(settings | {"OPERAND_STAGES": 2})
        if staged and staged.shared_bytes > launch.shared_bytes:
            launch, settings["OPERAND_STAGES"] = staged, 2
        sizes = launch.sizes
        filter_bytes = sizes["filter_stage_bytes"]
        room = hardware.shared_bytes - launch.shared_bytes + _FEWEST_FILTER_STAGES * filter_bytes
        # With a stage for each tap, warpgroups that share the filter get it by one copy.
        filters, taps = room // filter_bytes, math.prod(problem.window) // groups
        is_resident = blocks == 1 and 3 < taps <= min(filters, _MOST_FILTER_STAGES)
        filters = taps if is_resident else min(filters, _USUAL_FILTER_STAGES)
        settings |= {
            "STAGES": 2 + (room - filters * filter_bytes >= sizes["stage_bytes"]),
            "FILTER_STAGES": filters,
            "workspace": launch.workspace_bytes,
        }
        item = costs.item_clocks(problem, settings, groups, sizes["halo_rows"])
        waves = -(-sizes["items"] // cores)
        yield Tiling(waves * item / hardware.clocks_a_microsecond, settings)


def _gradient_shapes(problem: Convolution) -> Iterator[dict[str, Any]]:
    channels, features = (min(-(-n // CHUNK), 3) for n in (problem.channels, problem.features))
    runs = dict.fromkeys([(min(problem.window[-1], 3), 1), (channels, channels)])
    for (count, blocks), feature_blocks, tile in itertools.product(
        runs, {1, features}, (256, 192, 128, 64)
    ):
        yield {
            "RUNS": count,
            "CHANNEL_BLOCKS": blocks,
            "FEATURE_BLOCKS": feature_blocks,
            "TILE": tile,
        }


def _summing(problem: Convolution, launch_of: _Launcher, workspace_limit: int) -> Iterator[Tiling]:
    hardware, cores = launch_of.hardware, launch_of.hardware.multiprocessors
    partial_bytes = 4 * sum(tensor.size for tensor in problem.results)
    adding = 2 * partial_bytes / cores / _ADDED_BYTES_A_CLOCK
    for (halo, _), shape in itertools.product(_halos(problem), _gradient_shapes(problem)):
        settings = {**halo, **shape, "STAGED": 0, "scalars": [1, _FEWEST_ADDED_COLUMNS]}
        if not (launch := launch_of(settings)):
            continue
        settings["STAGED"] = int(bool(launch_of(settings | {"STAGED": 1})))
        units, tiles, rows = (launch.sizes[name] for name in ("units", "tiles", "halo_rows"))
        listed = launch.workspace_bytes - partial_bytes
        tile = costs.tile_clocks(problem, settings, rows)
        most = max(min(tiles, (workspace_limit - listed) // partial_bytes), 1)
        clocks, splits = min(
            (-(-units * n // cores) * (-(-tiles // n) + 2) * tile + n * adding, n)
            for n in (min(max(waves * cores // units, 1), most) for waves in (1, 2, 3))
        )
        columns = _FEWEST_ADDED_COLUMNS if splits > 64 else 128 if splits > 16 else launch.threads
        settings |= {"scalars": [splits, columns], "workspace": listed + splits * partial_bytes}
        yield Tiling(clocks / hardware.clocks_a_microsecond, settings)


def ranked_tilings(
    problem: Convolution, constants: Attributes, hardware: DeviceModel, workspace_limit: int
) -> list[Tiling]:
    """The most promising first. `constants` are the call's others."""
    launch_of = _Launcher(constants, hardware)
    if problem.kind != "kernel_gradient":
        tilings = _gathering(problem, launch_of)
    elif len(problem.sums) <= _MOST_KEPT_SUMS:
        tilings = _summing(problem, launch_of, workspace_limit)
    else:
        return []
    ranked = sorted(tilings, key=lambda tiling: tiling.us)
    return [each._replace(us=costs.total_us(problem, hardware, each.us)) for each in ranked]
