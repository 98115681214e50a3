"""Measures one contender in this process. run.py starts it, and reads its JSON lines."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax_layers
import torch
import torch_layers
from workloads import Workload, load_workloads

import jax_cudnn_ops as jco

_CALLS = 11
_BURSTS = 3
# Of a result's largest magnitude. f32 convolutions run in TF32.
_TOLERANCES = {"bfloat16": 1e-2, "float32": 3e-3, "float64": 1e-12}
_START_UP = Workload("start_up", "dense", "conv", "bfloat16", "channels_last", 1, [8, 8], 8, 8, [3, 3], [1, 1], [[1, 1]] * 2, [1, 1])


def _gpu_times(step: Callable[[], Any], wait: Callable[[Any], Any]) -> list[float]:
    """For each call, how long the GPU was busy with its kernels and copies, by CUPTI."""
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
    return times[1:]


def _time(step: Callable[[], Any], wait: Callable[[Any], Any]) -> dict[str, float]:
    wait(step())
    gpu_us = statistics.median(_gpu_times(step, wait))
    calls, bursts = 20 if gpu_us < 5000 else 2, []
    for _ in range(_BURSTS):
        start = time.perf_counter()
        for _ in range(calls):
            result = step()
        wait(result)
        bursts.append((time.perf_counter() - start) / calls * 1e6)
    return {"gpu_us": gpu_us, "wall_us": statistics.median(bursts)}


def _check(workload: Workload, results: Sequence[jax.Array]) -> float:
    worst = 0.0
    judged = torch_layers.as_stored_in_jax(workload, torch_layers.expected_results(workload))
    for result, expected in zip(results, judged, strict=True):
        error = ((torch.from_dlpack(result) - expected).abs().max() / expected.abs().max()).item()
        if not error <= _TOLERANCES[workload.dtype]:
            raise AssertionError(f"{workload.name} is wrong: relative error {error:.1e}")
        worst = max(worst, error)
    return worst


def _measure_jax(contender: str, workload: Workload) -> dict[str, Any]:
    tensors = torch_layers.as_stored_in_jax(workload, torch_layers.random_arguments(workload))
    torch.cuda.synchronize()
    arguments = jax.block_until_ready([jax.numpy.from_dlpack(tensor) for tensor in tensors])
    layer = (jax_layers.lax_layer if contender == "lax" else jax_layers.our_layer)(workload)
    step = jax_layers.step_of(layer, workload)
    start = time.perf_counter()
    results = jax.block_until_ready(step(*arguments))
    figures: dict[str, Any] = {"first_call_s": time.perf_counter() - start}
    if contender != "lax":
        figures["error"] = _check(workload, results)
        figures["tuned"] = jco.cache_info().misses
        figures["routes"] = [f"{r.op}: {r.route}, {r.reason}, {r.time_us} us" for r in jco.explain(step, *arguments)]
    if contender == "warm":
        return figures
    return figures | _time(lambda: step(*arguments), jax.block_until_ready)


def measure(contender: str, workload: Workload) -> dict[str, Any]:
    torch.cuda.empty_cache()
    if contender == "torch":
        layouts = [_time(step, lambda _: torch.cuda.synchronize()) for step in torch_layers.in_each_layout(workload)]
        return {figure: min(layout[figure] for layout in layouts) for figure in layouts[0]}
    with jax.enable_x64(workload.dtype == "float64"), jco.options(strict=True):
        return _measure_jax(contender, workload)


def main(contender: str, *names: str) -> None:
    torch.backends.cudnn.benchmark = True
    # A tiny layer first pays what a process pays once: loading cuDNN, and starting XLA's compiler.
    for workload in (_START_UP, *(w for w in load_workloads() if w.name in names)):
        print(json.dumps({"name": workload.name, **measure(contender, workload)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
