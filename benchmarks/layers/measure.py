"""Measures one contender in this process. run.py starts it."""

import argparse
import contextlib
import functools
import gc
import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import torch
from tqdm import tqdm

import jax_cudnn_ops as jco
from jax_cudnn_ops.diagnostics.wall_clock import seconds_a_call

from benchmarks.gpu_time import Step, gpu_us, wait
from benchmarks.layers import jax_layers, torch_layers
from benchmarks.layers.workloads import START_UP, Workload, every_workload

_BURSTS = 5
_SECONDS_A_BURST = 0.02
_MOST_CALLS_A_BURST = 40
# Of a result's largest magnitude. f32 convolutions run in TF32.
_TOLERANCES = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 3e-3, "float64": 1e-12}


def _wall_us(step: Step) -> float:
    """The median time a call takes when calls follow each other without waiting."""
    return 1e6 * seconds_a_call(step, wait, _BURSTS, _SECONDS_A_BURST, _MOST_CALLS_A_BURST)


def _checked_error(workload: Workload, results: Sequence[jax.Array]) -> float:
    worst = 0.0
    judged = torch_layers.as_stored_in_jax(workload, torch_layers.expected_results(workload))
    for result, expected in zip(results, judged, strict=True):
        error = ((torch.from_dlpack(result) - expected).abs().max() / expected.abs().max()).item()
        if not error <= _TOLERANCES[workload.dtype]:
            raise AssertionError(f"{workload.name} is wrong: relative error {error:.1e}")
        worst = max(worst, error)
    return worst


class Contestant:
    """One contender's step for one workload. Its arguments are made anew for each measurement."""

    def __init__(self, contender: str, workload: Workload) -> None:
        self.contender, self.workload = contender, workload
        layer = jax_layers.lax_layer if contender == "lax" else jax_layers.our_layer
        self._layer = layer(workload)
        self._step = jax_layers.step_of(self._layer, workload)

    @contextlib.contextmanager
    def _arguments(self) -> Iterator[list[jax.Array]]:
        tensors = torch_layers.as_stored_in_jax(
            self.workload, torch_layers.random_arguments(self.workload)
        )
        torch.cuda.synchronize()
        with jax.enable_x64(self.workload.dtype == "float64"), jco.options(strict=True):
            yield jax.block_until_ready([jax.numpy.from_dlpack(tensor) for tensor in tensors])

    def first_call(self) -> dict[str, Any]:
        with self._arguments() as arguments:
            gc.collect()  # A full collection takes 0.1 s, and would fall on any one workload.
            start = time.perf_counter()
            results = jax.block_until_ready(self._step(*arguments))
            figures: dict[str, Any] = {"first_call_s": time.perf_counter() - start}
            if self.contender != "lax":
                figures["error"] = _checked_error(self.workload, results)
                figures |= self._memory(arguments)
                figures["tuned"] = jco.cache_info().misses
                report = jco.explain(self._step, *arguments)
                figures["routes"] = [
                    f"{r.op}: {r.route}, {r.reason}, {r.time_us} us" for r in report
                ]
        return figures

    def _memory(self, arguments: Sequence[jax.Array]) -> dict[str, float]:
        lowered = self._step.lower(*arguments)
        workspaces = map(int, re.findall(r"workspace = (\d+)", lowered.as_text()))
        memory = lowered.compile().memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        figures = {
            "held_mib": (held + memory.temp_size_in_bytes) / 2**20,
            "workspace_mib": max(workspaces) / 2**20,
            "scratch_mib": memory.temp_size_in_bytes / 2**20,
        }
        if self.workload.op == "max_pool":
            y, pullback = jax.eval_shape(functools.partial(jax.vjp, self._layer), arguments[1])
            kept = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(pullback))
            figures["kept_bytes_an_output"] = kept / y.size
        return figures

    def times(self, name: str, clock: Callable[[Step], float]) -> dict[str, float]:
        if self.contender == "torch":
            steps = torch_layers.in_each_layout(self.workload)
            times = {layout: clock(step) for layout, step in steps.items()}
            return {name: min(times.values()), f"same_layout_{name}": times[self.workload.layout]}
        with self._arguments() as arguments:
            return {name: clock(lambda: self._step(*arguments))}


def measure(contender: str, workloads: Sequence[Workload]) -> dict[str, dict[str, Any]]:
    torch.backends.cudnn.benchmark = True
    contestants = [Contestant(contender, workload) for workload in workloads]
    figures: dict[str, dict[str, Any]] = {workload.name: {} for workload in workloads}

    def each(stage: str) -> Iterator[tuple[Contestant, dict[str, Any]]]:
        for contestant in tqdm(contestants, f"{contender}: {stage}", leave=False, disable=None):
            yield contestant, figures[contestant.workload.name]

    if contender != "torch":
        for contestant, row in each("first calls"):
            row.update(contestant.first_call())
    if contender != "warm":
        # CUPTI comes last: once attached, it slows the host.
        for name, clock in (("wall_us", _wall_us), ("gpu_us", gpu_us)):
            for contestant, row in each(name):
                row.update(contestant.times(name, clock))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=("ours", "warm", "lax", "torch"))
    parser.add_argument("names", nargs="+")
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    workloads = [START_UP, *(w for w in every_workload() if w.name in arguments.names)]
    arguments.output.write_text(json.dumps(measure(arguments.contender, workloads)))


if __name__ == "__main__":
    main()
