"""The route to csrc/kernels/grid_sample/."""

import math
from collections.abc import Iterator, Sequence

from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.gpu import Gpu, hardware_of
from jax_cudnn_ops.core.kernels import in_rounds, index_type, widest_lanes
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import FLOATS, lift
from jax_cudnn_ops.core.route import Route, first_reason
from jax_cudnn_ops.ops.grid_sample.problem import PADDING_MODES, GridSample

_THREADS, _WARP = 256, 32
_BUSY_THREADS = 1024  # Of a multiprocessor.
_SUMS_A_SECTOR = 8
_ADDS_PAIRS = 90  # The first architecture that does so in one atomic.
_FEWEST_SHARED_PACKS = 4  # Each of a team's threads finds the point for itself.


def _refusal(problem: GridSample, options: Options) -> str | None:
    return first_reason(
        {
            f"no kernel for {problem.op}": problem.kind == "tangent",
            f"no sampling kernel for {problem.dtype}": problem.dtype not in FLOATS,
            "the sampling kernel takes axes under 2^28": max(problem.x.shape + problem.y.shape)
            >= 2**28,
        }
    )


def _describe(problem: GridSample, options: Options, settings: Attributes) -> Call:
    # Tiles, teams and groups of channels are padded.
    points = problem.grid.size * min(problem.channels, _WARP)
    constants: Attributes = {
        "ELEMENT": problem.dtype,
        "GRID": problem.grid_dtype,
        "INDEX": index_type(problem, 2 * max(points, 2 * problem.x.size)),
        "RANK": len(problem.image),
        "IMAGE": lift(problem.image, 3, 1),
        "OUTPUT": lift(problem.output, 3, 1),
        "CHANNELS": problem.channels,
        "CHANNELS_LAST": int(problem.channels_last),
        "NEAREST": int(problem.mode == "nearest"),
        "PADDING": PADDING_MODES.index(problem.padding_mode),
        "ALIGNED": int(problem.align_corners),
    }
    own: Attributes = {"kernel": "grid_sample", "BACKWARD": int(problem.kind == "grid_gradient")}
    if problem.kind == "image_gradient":
        own = {
            "kernel": "grid_sample_image_gradient",
            "DETERMINISTIC": int(bool(options.deterministic)),
        }
    return Call("kernel", {**own, **constants})


def _tile(problem: GridSample, points: int) -> list[int]:
    """Of up to so many points. It pads no axis by an eighth or more."""
    sizes, tile = lift(problem.output, 3, 1), [1, 1, 1]
    for axis in (2, 2, 2, 2, 2, 1, 1, 0, 1, 0):
        if math.prod(tile) < points and -sizes[axis] % (2 * tile[axis]) * 8 < sizes[axis]:
            tile[axis] *= 2
    return tile


def _team(problem: GridSample, gpu: Gpu | None) -> int:
    """Channels that are last are read together. Others are shared only to keep the GPU busy."""
    if problem.channels_last:
        packs = problem.channels // widest_lanes(problem.channels, problem.dtype)
        wanted = packs if packs >= _FEWEST_SHARED_PACKS else 1
    else:
        busy = _BUSY_THREADS * hardware_of(gpu).multiprocessors
        wanted = min(busy * problem.channels // problem.y.size, problem.channels)
    return min(2 ** (max(wanted, 1).bit_length() - 1), _WARP)


def _layouts_of_sums(
    problem: GridSample, options: Options, gpu: Gpu | None
) -> Iterator[tuple[int, bool]]:
    """Each GROUP, and whether it is PAIRED. The later ones need less workspace."""
    # Atomics are faster on two neighbouring sectors.
    sectors = 1 if problem.channels % (2 * _SUMS_A_SECTOR) else 2
    group = problem.channels
    if not problem.channels_last:
        group = min(group, sectors * _SUMS_A_SECTOR)
    is_plain = (
        problem.mode != "nearest" and problem.dtype != "float64" and not options.deterministic
    )
    if is_plain and 2 * group <= _SUMS_A_SECTOR and hardware_of(gpu).architecture >= _ADDS_PAIRS:
        yield group, True
    yield group, False
    if not problem.channels_last:
        yield 1, False


def _propose(problem: GridSample, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    if problem.kind != "image_gradient":
        team = _team(problem, gpu)
        return [
            {"TILE": _tile(problem, _THREADS // team), "TEAM": team, "scalars": [problem.batch]}
        ]
    # The sums of a round then stay in the L2 cache from their clearing to their last reading.
    tile, cached = _tile(problem, _THREADS), hardware_of(gpu).l2_bytes // 2
    for group, is_paired in _layouts_of_sums(problem, options, gpu):
        settings: Attributes = {"TILE": tile, "GROUP": group, "PAIRED": int(is_paired)}
        call = ROUTE.call(problem, options, settings)
        if rounds := in_rounds(call, problem.batch, options, cached):
            return [{**settings, **rounds}]
    return []


ROUTE = Route("kernel", _refusal, _describe, _propose, naming=("TILE", "TEAM", "GROUP"))
