"""Ranks the tensor-core kernels' tilings, so that only a few need be compiled and timed.

The constants were fitted to the times of some 1,700 tilings of 43 layers on an H100.
"""

import functools
import heapq
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.routes.tensor_core_tilings import Geometry, Work

_REGISTERS, _MOST_WARPS = 2**16, 48  # Of a multiprocessor.
_RESERVED_SHARED_BYTES = 1024  # For each block.
_MOST_RESIDENT = 4
_SCHEDULERS = 4
# Clocks of a multiprocessor.
_A_PRODUCT, _A_FRAGMENT, _A_ROUNDING = 1.57, 2.74, 4.8
_A_VECTOR, _A_TRANSPOSED_VECTOR = 0.17, 0.61
_WAIT_A_JOB, _WAIT_FOR_MEMORY = 225, 830
_STALLS_OF_ONE_WARP = 0.85
_SHARE_OF_THE_L2_RATE = 0.44
# What a program's operands add, if no other block runs meanwhile, and if a halo comes in chunks.
_ALONE, _IN_CHUNKS = 0.15, 0.12
# A thread's epilogue is unrolled over its results. With more steps it takes seconds to compile.
_MOST_UNROLLED_STEPS = 3200
_RANKED = 200
_LIKENESS_PENALTY = 0.08


class Tiling(NamedTuple):
    work: Work
    stages: int
    resident: int
    splits: int

    @property
    def settings(self) -> dict[str, Any]:
        launch = {"STAGES": self.stages, "RESIDENT": self.resident, "scalars": [self.splits]}
        return {**self.work.settings, **launch}


def tilings(problem: Convolution, hardware: DeviceModel) -> Iterator[Tiling]:
    for work in Geometry(problem).works():
        by_threads = min(
            _REGISTERS // (32 * work.warps * work.registers), _MOST_WARPS // work.warps
        )
        for stages in (1, 2, 3):
            shared = work.shared_bytes(stages) + _RESERVED_SHARED_BYTES
            by_memory = (hardware.shared_bytes + _RESERVED_SHARED_BYTES) // shared
            if resident := min(by_threads, by_memory, _MOST_RESIDENT):
                splits = max(resident * hardware.multiprocessors // work.units, 1)
                # As few as take the same number of rounds.
                splits = -(-work.tiles // -(-work.tiles // splits))
                yield Tiling(work, stages, resident, splits)


def _microseconds(channels_last: bool, nbytes: int, hardware: DeviceModel, tiling: Tiling) -> float:
    work, stages, resident, splits = tiling
    blocks = -(-work.units * splits // hardware.multiprocessors)
    rounds, together = -(-work.tiles // splits), min(blocks, resident)
    warps = together * work.warps
    # Each scheduler has its own tensor core, and the fullest one decides.
    unevenness = -(-warps // _SCHEDULERS) * _SCHEDULERS / warps
    issuing = (work.products + work.fragments) / _SCHEDULERS + _A_ROUNDING * work.rounded
    multiplying = _A_PRODUCT * hardware.clocks_an_mma * work.products
    busy = math.hypot(unevenness * multiplying, unevenness * issuing, _A_FRAGMENT * work.fragments)
    busy += work.vectors * (_A_VECTOR if channels_last else _A_TRANSPOSED_VECTOR)
    waits = work.jobs * (_WAIT_A_JOB + _WAIT_FOR_MEMORY * (stages == 1)) / together
    clocks = blocks * rounds * (busy * (1 + _STALLS_OF_ONE_WARP / warps) + waits)
    moved = 16 * work.units * work.tiles * (work.vectors + work.stores)
    limits = (
        clocks / hardware.clocks_a_microsecond,
        moved / (_SHARE_OF_THE_L2_RATE * hardware.l2_bytes_a_microsecond),
        nbytes / hardware.memory_bytes_a_microsecond,
    )
    # The largest limit decides, but the others overlap it only in part.
    return math.cbrt(sum(limit**3 for limit in limits))


def estimated_us(problem: Convolution, hardware: DeviceModel, tiling: Tiling) -> float:
    return _microseconds(problem.channels_last, problem.nbytes, hardware, tiling)


def _unrolled_steps(problem: Convolution, tiling: Tiling) -> int:
    if problem.kind == "kernel_gradient" or not problem.epilogue:
        return 0
    results = 4 * tiling.work.settings["ROWS"] * tiling.work.settings["RESULT_TILES"]
    return results * problem.epilogue.length


def promising_tilings(problem: Convolution, hardware: DeviceModel, count: int) -> list[Tiling]:
    """The cheapest tilings. The model is rough, so they are kept unalike."""
    plain = functools.partial(_microseconds, problem.channels_last, problem.nbytes, hardware)
    loads_operands = problem.kind != "kernel_gradient" and any(
        program and program.operands and (program is problem.prologue or program.is_derivative)
        for program in (problem.prologue, problem.epilogue)
    )

    def cost(tiling: Tiling) -> float:
        waits = _ALONE * (tiling.resident == 1) + _IN_CHUNKS * (tiling.work.jobs > 1)
        return plain(tiling) * (1 + waits * loads_operands)

    quick = (
        tiling
        for tiling in tilings(problem, hardware)
        if _unrolled_steps(problem, tiling) <= _MOST_UNROLLED_STEPS
    )
    ranked = heapq.nsmallest(_RANKED, quick, key=cost)
    scores, settings = dict(enumerate(map(cost, ranked))), [each.settings for each in ranked]
    chosen: list[Tiling] = []
    while scores and len(chosen) < count:
        best = min(scores, key=scores.__getitem__)
        chosen.append(ranked[best])
        for other in list(scores):
            same = [value == settings[other][name] for name, value in settings[best].items()]
            scores[other] *= 1 + _LIKENESS_PENALTY * (sum(same) / len(same)) ** 3
            if all(same):
                del scores[other]
    return chosen
