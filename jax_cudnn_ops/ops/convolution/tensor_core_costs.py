"""Ranks the tensor-core kernels' tilings, so that only a few need be compiled and timed."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.tensor_core_tilings import Geometry, Work

_REGISTERS, _MOST_WARPS = 2**16, 48  # Of a multiprocessor.
_RESERVED_SHARED_BYTES = 1024  # For each block.
_MOST_RESIDENT = 4
# A multiprocessor's clocks.
_A_PRODUCT, _A_FRAGMENT = 1.45, 4
# Instructions of one thread.
_A_VECTOR, _A_TRANSPOSED_VECTOR, _A_STORE = 30, 50, 20
_WAIT_A_JOB, _WAIT_FOR_MEMORY = 400, 1500
_LIKENESS_PENALTY = 0.02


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


def microseconds(problem: Convolution, hardware: DeviceModel, tiling: Tiling) -> float:
    work, stages, resident, splits = tiling
    blocks = -(-work.units * splits // hardware.multiprocessors)
    rounds, together = -(-work.tiles // splits), min(blocks, resident)
    a_vector = _A_VECTOR if problem.channels_last else _A_TRANSPOSED_VECTOR
    moving = (a_vector * work.vectors + _A_STORE * work.stores) / 32
    limits = (
        _A_PRODUCT * work.products,
        _A_FRAGMENT * work.fragments + work.vectors / 4 + work.stores / 4,
        (work.products + work.fragments + 4 * work.rounded + moving) / 4,
    )
    busy = math.hypot(*limits) * (1 + 1 / (together * work.warps))
    waits = work.jobs * (_WAIT_A_JOB + _WAIT_FOR_MEMORY * (stages == 1)) / together
    arithmetic = blocks * rounds * (busy + waits) / hardware.clocks_a_microsecond
    moved = 16 * work.units * work.tiles * (work.vectors + work.stores)
    memory = max(
        problem.nbytes / hardware.memory_bytes_a_microsecond,
        2.5 * moved / hardware.l2_bytes_a_microsecond,
    )
    fixed = 2 * work.units * splits * work.fixed_bytes / hardware.memory_bytes_a_microsecond
    return math.cbrt(arithmetic**3 + memory**3) + fixed + 2 * hardware.launch_microseconds


def promising_tilings(problem: Convolution, hardware: DeviceModel, count: int) -> list[Tiling]:
    """The cheapest tilings. The model is rough, so they are kept unalike."""
    found = list(tilings(problem, hardware))
    scores = {at: microseconds(problem, hardware, tiling) for at, tiling in enumerate(found)}
    settings = [tiling.settings for tiling in found]
    chosen: list[Tiling] = []
    while scores and len(chosen) < count:
        best = min(scores, key=scores.__getitem__)
        chosen.append(found[best])
        for other in list(scores):
            alike = sum(value == settings[other][name] for name, value in settings[best].items())
            scores[other] *= 1 + _LIKENESS_PENALTY * (alike / len(settings[best])) ** 3 * 4
            if alike == len(settings[best]):
                del scores[other]
    return chosen
