"""Decides how a problem runs on CUDA."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.errors import BrokenLibraryError, CudnnError
from jax_cudnn_ops.ffi import Slicing
from jax_cudnn_ops.gpu import Gpu, local_gpu, warn_of
from jax_cudnn_ops.problem import FLOATS, Problem
from jax_cudnn_ops.routes import left_to_xla
from jax_cudnn_ops.routes.route import INDEX_LIMIT
from jax_cudnn_ops.tuning.bench import NoRoomError, free_bytes
from jax_cudnn_ops.tuning.cache import remembered
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.compiled_code import ensure_compiled
from jax_cudnn_ops.tuning.faults import Faults
from jax_cudnn_ops.tuning.heuristic import ahead_of_time, first_trusted
from jax_cudnn_ops.tuning.race import race
from jax_cudnn_ops.tuning.variants import Variant, find_variants
from jax_cudnn_ops.tuning.vetting import vetted

_MOST_PIECES = 2**16  # Each is a launch.


def slicing_for(problem: Problem, devices: int) -> Slicing:
    if problem.is_symbolic or problem.is_empty:
        return Slicing()
    shards = math.gcd(problem.batch, devices)
    samples = problem.batch // shards
    largest = max(tensor.size for tensor in problem.tensors if tensor.batched) // shards
    counts = range(min(largest // INDEX_LIMIT + 1, samples), min(samples, _MOST_PIECES) + 1)
    # What stays too large is left to the routes that index in 64 bits.
    return Slicing(shards, next((n for n in counts if samples % n == 0), 1))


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


def _select(variants: Sequence[Variant], gpu: Gpu, options: Options, remark: str = "") -> Choice:
    faults = Faults()
    selector = first_trusted if options.selection == "heuristic" else race
    # A fresh thread is outside the caller's trace, so it can allocate arrays.
    with ThreadPoolExecutor(1) as pool:
        choice = pool.submit(selector, variants, gpu, options, faults).result()
    choice = choice or _no_candidate(options)
    return dataclasses.replace(choice, reason=faults.appended_to(choice.reason + remark))


def _version(variants: Sequence[Variant]) -> int:
    return max(variant.version for variant in variants)


def _on_gpu(problem: Problem, variants: Sequence[Variant], gpu: Gpu, options: Options) -> Choice:
    select = functools.partial(_select, variants, gpu)
    vet = functools.partial(vetted, problem, variants, gpu, options)
    try:
        choice = remembered(problem, options, gpu, _version(variants), lambda: select(options), vet)
    except NoRoomError:
        # Most of what little is free must be left for the program's own results.
        limit = min(options.workspace_limit, free_bytes(gpu) // 4)
        untimed = dataclasses.replace(options, selection="heuristic", workspace_limit=limit)
        choice = select(untimed, " (no memory free for timing)")
    if choice.route != "reference":
        for call in (choice.call(problem, options), *choice.mending_calls(problem)):
            ensure_compiled(call, gpu, options)
    return choice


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
        return ahead_of_time(variants, options) or _no_candidate(options)
    if gpu.fault:
        return _unsupported(gpu.fault)
    try:
        return _on_gpu(problem, variants, gpu, options)
    except BrokenLibraryError as error:
        # cuDNN loads its parts on demand. No choice is kept, or it would outlast the repair.
        return _unsupported(warn_of(error))
    except CudnnError as error:
        raise type(error)(f"{error}, while choosing how to run {problem}") from error
