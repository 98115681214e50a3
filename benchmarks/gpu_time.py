"""Times what the GPU does for a call of JAX's or of PyTorch's."""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import torch

Step = Callable[[], Any]

_CALLS = 11


def wait(result: Any) -> None:
    jax.block_until_ready(result)
    torch.cuda.synchronize()


def gpu_us(step: Step) -> float:
    """The median time for which a call keeps the GPU busy with kernels and copies, by CUPTI."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_CALLS + 1):
            wait(step())
            torch.cuda._sleep(1)  # Its kernel marks where a call ends.
            torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    times, busy, covered = [], 0.0, 0.0
    for event in sorted(events, key=lambda event: event.time_range.start):
        if "spin_kernel" in event.name:
            times.append(busy)
            busy = 0.0
        else:  # Kernels on parallel streams count once.
            busy += max(event.time_range.end - max(event.time_range.start, covered), 0)
            covered = max(covered, event.time_range.end)
    if len(times) < _CALLS or not all(times[1:]):
        raise RuntimeError(f"the profiler missed calls: {times}")
    return statistics.median(times[1:])
