"""Decides how a problem runs on CUDA."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import jax

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.errors import CudnnError
from jax_cudnn_ops.ffi import Attributes, Slicing
from jax_cudnn_ops.gpu import Gpu, local_gpu
from jax_cudnn_ops.problem import FLOATS, Problem
from jax_cudnn_ops.routes import left_to_xla
from jax_cudnn_ops.routes.route import INDEX_LIMIT, Route
from jax_cudnn_ops.tuning.bench import NoRoomError, free_bytes
from jax_cudnn_ops.tuning.cache import is_stored, remembered
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.compiled_code import ensure_compiled
from jax_cudnn_ops.tuning.heat import compile_entries, entries_of, try_plan
from jax_cudnn_ops.tuning.race import race
from jax_cudnn_ops.tuning.variants import Variant, find_variants


def slicing_for(problem: Problem, devices: int) -> Slicing:
    if problem.is_symbolic or problem.is_empty:
        return Slicing()
    shards = math.gcd(problem.batch, devices)
    samples = problem.batch // shards
    largest = max(tensor.size for tensor in problem.tensors if tensor.batched) // shards
    divisors = (n for n in range(largest // INDEX_LIMIT + 1, samples) if samples % n == 0)
    return Slicing(shards, next(divisors, samples))


def effective_options(problem: Problem, options: Options) -> Options:
    if problem.dtype not in FLOATS:
        options = dataclasses.replace(options, allow_inexact=False)
    # Every process of a job must lower the same program, whatever its stopwatch or cache says.
    if jax.distributed.is_initialized():
        options = dataclasses.replace(options, selection="heuristic")
    return options


def _unsupported(reason: str) -> Choice:
    return Choice("reference", reason, unsupported=True)


def _no_candidate(options: Options) -> Choice:
    return _unsupported(
        "no candidate runs it correctly within "
        f"workspace_limit={options.workspace_limit}, deterministic={options.deterministic} "
        f"and allow_inexact={options.allow_inexact}"
    )


def _in_order(
    variants: Sequence[Variant], gpu: Gpu | None, options: Options
) -> Iterator[tuple[Variant, Route, Attributes]]:
    for variant in variants:
        for route in variant.routes:
            for settings in route.candidates(variant.problem, options, gpu):
                yield variant, route, settings


def _first_that_builds(variants: Sequence[Variant], gpu: Gpu, options: Options) -> Choice:
    for variant, route, settings in _in_order(variants, gpu, options):
        if plan := try_plan(route, variant.problem, settings, gpu, options):
            settings = {**settings, "workspace": plan.workspace_bytes}
            return Choice(route.name, "heuristic", variant.rewrites, settings)
    return _no_candidate(options)


def _ahead_of_time(variants: Sequence[Variant], options: Options) -> Choice:
    for variant, route, settings in _in_order(variants, None, options):
        if cast(int, settings.get("workspace", 0)) > options.workspace_limit:
            continue
        reason = "heuristic, with no GPU at hand"
        return Choice(route.name, reason, variant.rewrites, {"workspace": 0, **settings})
    return _no_candidate(options)


def _version(variants: Sequence[Variant]) -> int:
    return max(variant.version for variant in variants)


def _on_gpu(problem: Problem, variants: Sequence[Variant], gpu: Gpu, options: Options) -> Choice:
    def decide() -> Choice:
        if options.selection == "heuristic":
            return _first_that_builds(variants, gpu, options)
        # A fresh thread is outside the caller's trace, so it can allocate arrays.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(race, variants, gpu, options).result() or _no_candidate(options)

    try:
        choice = remembered(problem, options, gpu, _version(variants), decide)
    except NoRoomError:
        # Most of what little is free must be left for the program's own results.
        limit = min(options.workspace_limit, free_bytes(gpu) // 4)
        choice = _first_that_builds(
            variants, gpu, dataclasses.replace(options, workspace_limit=limit)
        )
        choice = dataclasses.replace(choice, reason=f"{choice.reason} (no memory free for timing)")
    if choice.route != "reference":
        for call in choice.calls(problem, options):
            ensure_compiled(call, gpu, options)
    return choice


def anticipate(problem: Problem, options: Options, slicing: Slicing) -> None:
    """Starts to compile the kernels that choosing for `problem` would have to wait for."""
    if options.selection == "heuristic" or problem.scattered or left_to_xla(problem, options):
        return
    problem = slicing.one_slice(problem)
    (variants, _), gpu = find_variants(problem, options), local_gpu()
    if (
        variants
        and gpu
        and not gpu.fault
        and not is_stored(problem, options, gpu, _version(variants))
    ):
        compile_entries(variants[0], entries_of(variants[0], gpu, options), gpu, options)


def choose(problem: Problem, options: Options, slicing: Slicing) -> Choice:
    """How each slice of `problem` runs on CUDA. `options` are the effective ones."""
    if reason := left_to_xla(problem, options):
        return Choice("reference", reason)
    if problem.is_symbolic:
        return _unsupported("its shapes are symbolic")
    if problem.scattered:
        return _unsupported("it is sharded along another axis than the batch")
    problem = slicing.one_slice(problem)
    variants, refusal = find_variants(problem, options)
    if not variants:
        return _unsupported(refusal)
    gpu = local_gpu()
    if gpu is None:
        return _ahead_of_time(variants, options)
    if gpu.fault:
        return _unsupported(gpu.fault)
    try:
        return _on_gpu(problem, variants, gpu, options)
    except CudnnError as error:
        raise type(error)(f"{error}, while choosing how to run {problem}") from error
