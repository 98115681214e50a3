"""Tunes and compiles the models side by side, and then times each alone."""

import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import jax_cudnn_ops as jco
from jax_cudnn_ops.tuning import compiled_code, search, timing

from benchmarks.models.measure import figures_of
from benchmarks.models.steps import MODELS, jax_step

_OURS = ("ours", "optimized")
_SLOWDOWN = 3  # Of a process that shares the host and the GPU.


def _compiled(name: str, contender: str) -> tuple[Any, Any]:
    (jco.install if contender == "ours" else jco.uninstall)()
    decorators = [jco.optimize] * (contender == "optimized")
    step, arguments = jax_step(MODELS[name], *decorators)
    return step.lower(*arguments).compile(), arguments


def _prepare(name: str, contenders: Sequence[str]) -> None:
    # The tuner's limits are meant for a machine that it has to itself.
    search._SECONDS_TO_DEADLINE = 600
    compiled_code._SECONDS_A_KERNEL = compiled_code._SECONDS_AN_ENGINE = 600
    search._SECONDS_A_PROBLEM *= _SLOWDOWN
    timing._SECONDS_A_VARIANT *= _SLOWDOWN
    for contender in contenders:
        _compiled(name, contender)


def _time(name: str, contenders: Sequence[str], all_loaded: Any, turn: Any) -> dict[str, Any]:
    try:
        steps = {contender: _compiled(name, contender) for contender in contenders}
    finally:
        all_loaded.wait()
    with turn:
        arguments = jax.device_put(steps["ours"][1])
        return {who: figures_of(step, arguments) for who, (step, _) in steps.items()}


def _in_processes(calls: Sequence[Callable[[], Any]], at_once: int | None) -> list[Any]:
    """Each call has a new process, whose memory is free again afterwards."""
    with ProcessPoolExecutor(at_once, max_tasks_per_child=1) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def measure_together(names: Sequence[str], with_lax: bool, caches: Path) -> dict[str, Any]:
    environment = {
        "JAX_CUDNN_OPS_CACHE_DIR": str(caches / "choices"),
        "JAX_COMPILATION_CACHE_DIR": str(caches / "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    peers = ("lax",) * with_lax
    groups = [_OURS, *[peers] * with_lax]
    with mock.patch.dict(os.environ, environment):
        # A pool would keep all the memory that XLA's own tuning has used.
        with mock.patch.dict(os.environ, XLA_PYTHON_CLIENT_ALLOCATOR="platform"):
            _in_processes([functools.partial(_prepare, n, g) for n in names for g in groups], None)
        with multiprocessing.get_context("spawn").Manager() as manager:
            shared = (*_OURS, *peers), manager.Barrier(len(names)), manager.Lock()
            timed = _in_processes([functools.partial(_time, n, *shared) for n in names], len(names))
    return dict(zip(names, timed))
