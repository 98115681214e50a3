"""The tilings of the wgmma kernels, ranked by estimate. Their layout.h has the terms."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Attributes
from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.core.errors import refusable
from jax_cudnn_ops.core.problem import lift
from jax_cudnn_ops.ops.convolution.problem import Convolution

_CHUNK, _ROW_BYTES, _THREADS = 64, 128, 384
_MOST_BLOCKS = 2**22
_STRIPS = (16, 32, 64)
_FILTER_BYTES = _CHUNK * _ROW_BYTES
_FEWEST_FILTER_STAGES, _USUAL_FILTER_STAGES, _MOST_FILTER_STAGES = 4, 8, 18
_MOST_KEPT_SUMS = 3  # Of a kernel gradient's program, by each thread that loads.
# For one multiprocessor: through the producers' registers, and by the copy engine.
_LOADED_BYTES_A_CLOCK, _COPIED_BYTES_A_CLOCK = 16, 48
_CLOCKS_A_STORED_SLOT = 12
_SHARE_NOT_HIDDEN = 0.25  # Of the loads or the products, whichever take less.


class Tiling(NamedTuple):
    clocks: float
    settings: Attributes


def _launch(constants: Attributes, settings: Attributes) -> Any:
    """None if the kernel cannot take them."""
    with refusable():
        return extension.describe_launch({**constants, **settings})
    return None


def _overlapped(products: float, loaded_bytes: float, copied_bytes: float = 0) -> float:
    loads = loaded_bytes / _LOADED_BYTES_A_CLOCK + copied_bytes / _COPIED_BYTES_A_CLOCK
    less, more = sorted((products, loads))
    return more + _SHARE_NOT_HIDDEN * less


def _halos(problem: Convolution) -> Iterator[tuple[Attributes, int]]:
    """The ways to cut an image and to share halos, each with its number of tap groups."""
    window, stride, dilation = (
        lift(each, 3, 1) for each in (problem.window, problem.stride, problem.dilation)
    )
    is_backward = problem.kind == "input_gradient"
    width = -(-problem.image[-1] // stride[2]) if is_backward else problem.output[-1]
    for shares in itertools.product([0], *({0, int(taps > 1)} for taps in window[1:])):
        axes = zip(shares, window, stride, dilation)
        groups = math.prod(min(s // math.gcd(s, d), k) if own else k for own, k, s, d in axes)
        counts = {1, *(-(-width // strip) for strip in _STRIPS if shares[1])}
        for count in sorted(counts):
            yield {"SHARES": list(shares), "STRIP": -(-width // count)}, groups


def _gathering(
    problem: Convolution, constants: Attributes, hardware: DeviceModel
) -> Iterator[Tiling]:
    sources, results = problem.operands[0].shape[1], problem.results[0].shape[1]
    chunks, taps = -(-sources // _CHUNK), math.prod(problem.window)
    phases = math.prod(problem.stride) if problem.kind == "input_gradient" else 1
    for (halo, groups), blocks, columns in itertools.product(
        _halos(problem), (1, 2)[: 1 + (results > _CHUNK)], (256, 192, 128)
    ):
        settings = {**halo, "BLOCKS": blocks, "COLUMNS": columns, "scalars": [_MOST_BLOCKS]}
        least = {"STAGES": 2, "FILTER_STAGES": _FEWEST_FILTER_STAGES}
        launch = _launch(constants, settings | least)
        if not launch or (room := hardware.shared_bytes - launch.shared_bytes) < 0:
            continue
        halo_bytes = (launch.shared_bytes - _FEWEST_FILTER_STAGES * _FILTER_BYTES) // 2
        filters = _FEWEST_FILTER_STAGES + room // _FILTER_BYTES
        # With a stage for each tap, warpgroups that share the filter get it by one copy.
        own_taps = taps // groups
        wanted = own_taps if blocks == 1 and _FEWEST_FILTER_STAGES <= own_taps <= filters else 0
        spare = room - (max(wanted, _USUAL_FILTER_STAGES) - _FEWEST_FILTER_STAGES) * _FILTER_BYTES
        more_halos = int(spare >= halo_bytes)
        settings |= {
            "STAGES": 2 + more_halos,
            "FILTER_STAGES": min(wanted or min(filters, _USUAL_FILTER_STAGES), _MOST_FILTER_STAGES),
            "scalars": [hardware.multiprocessors],
            "workspace": launch.workspace_bytes,
        }
        loaded = groups * halo_bytes * jnp.dtype(problem.dtype).itemsize / 2
        item = chunks * _overlapped(taps * 4 * columns, loaded, taps * blocks * _FILTER_BYTES)
        item += phases * columns * _CLOCKS_A_STORED_SLOT
        yield Tiling(-(-launch.stages[1].blocks // hardware.multiprocessors) * item, settings)


def _gradient_shapes(problem: Convolution) -> Iterator[Attributes]:
    channels, features = (min(-(-n // _CHUNK), 3) for n in (problem.channels, problem.features))
    runs = dict.fromkeys([(min(problem.window[-1], 3), 1), (channels, channels)])
    for (count, blocks), feature_blocks, tile, is_staged in itertools.product(
        runs, {1, features}, (256, 192, 128, 64), (1, 0)
    ):
        if len(problem.sums) <= _MOST_KEPT_SUMS:
            yield {
                "RUNS": count,
                "CHANNEL_BLOCKS": blocks,
                "FEATURE_BLOCKS": feature_blocks,
                "TILE": tile,
                "STAGED": is_staged,
            }


def _summing(
    problem: Convolution, constants: Attributes, hardware: DeviceModel, workspace_limit: int
) -> Iterator[Tiling]:
    partial_bytes = 4 * sum(tensor.size for tensor in problem.results)
    for (halo, _), shape in itertools.product(_halos(problem), _gradient_shapes(problem)):
        settings: dict[str, Any] = {**halo, **shape, "scalars": [1, _THREADS]}
        launch = _launch(constants, settings)
        if not launch or launch.shared_bytes > hardware.shared_bytes:
            continue
        units, rows = launch.stages[0].blocks, settings["TILE"]
        tiles = (launch.workspace_bytes - partial_bytes) // (4 * units)  # It lists them all.
        unstaged = _launch(constants, settings | {"STAGED": 0})
        loaded = unstaged.shared_bytes / 2 / _ROW_BYTES * (5 if settings["STAGED"] else 10)
        tile = 500 + max(6 * rows * settings["RUNS"], loaded) + loaded / 2
        adding = 2 * partial_bytes / hardware.multiprocessors / _LOADED_BYTES_A_CLOCK
        counts = (max(waves * hardware.multiprocessors // units, 1) for waves in (1, 2, 3))
        most = max(min(tiles, workspace_limit // launch.workspace_bytes), 1)
        clocks, splits = min(
            (-(-units * n // hardware.multiprocessors) * -(-tiles // n) * tile + n * adding, n)
            for n in (min(count, most) for count in counts)
        )
        settings["scalars"] = [splits, 48 if splits > 64 else 128 if splits > 16 else _THREADS]
        workspace = _launch(constants, settings).workspace_bytes
        yield Tiling(clocks, settings | {"workspace": workspace})


def ranked_tilings(
    problem: Convolution, constants: Attributes, hardware: DeviceModel, workspace_limit: int
) -> list[Attributes]:
    """The most promising first. `constants` are the call's others."""
    if problem.kind == "kernel_gradient":
        tilings = _summing(problem, constants, hardware, workspace_limit)
    else:
        tilings = _gathering(problem, constants, hardware)
    return [tiling.settings for tiling in sorted(tilings, key=lambda tiling: tiling.clocks)]
