"""Decides how a problem runs on CUDA."""

import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from jax_cudnn_ops.core.errors import BrokenLibraryError, CudnnError
from jax_cudnn_ops.core.gpu import Gpu, local_gpu, warn_of
from jax_cudnn_ops.core.operation import operation_of
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import FLOATS, Problem, Slicing
from jax_cudnn_ops.core.route import Origin
from jax_cudnn_ops.tuning.bench import NoRoomError, free_bytes
from jax_cudnn_ops.tuning.cache import remembered
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.compiled_code import ensure_compiled
from jax_cudnn_ops.tuning.faults import Faults
from jax_cudnn_ops.tuning.heuristic import ahead_of_time, first_trusted
from jax_cudnn_ops.tuning.search import fastest
from jax_cudnn_ops.tuning.validation import validated
from jax_cudnn_ops.tuning.variants import Variant, find_variants, refusal, versions


def left_to_xla(problem: Problem, options: Options) -> str | None:
    """Why XLA runs a problem by choice."""
    operation = operation_of(problem)
    if options.route == "reference":
        return "route='reference'"
    if problem.is_empty:
        return "there is nothing to compute"
    if not operation.routes:
        return f"XLA runs every {problem.name}"
    if options.route != "auto" or problem.is_symbolic:
        return None
    return operation.left_to_xla(problem, options)


def effective_options(problem: Problem, options: Options) -> Options:
    if problem.dtype not in FLOATS:
        options = dataclasses.replace(options, allow_inexact=False)
    # Every process of a job must lower the same program, whatever its timings or cache say.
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
    selector = first_trusted if options.selection == "heuristic" else fastest
    # A fresh thread is outside the caller's trace, so it can allocate arrays.
    with ThreadPoolExecutor(1) as pool:
        choice = pool.submit(selector, variants, gpu, options, faults).result()
    choice = choice or _no_candidate(options)
    return dataclasses.replace(choice, reason=faults.appended_to(choice.reason + remark))


def _on_gpu(problem: Problem, variants: Sequence[Variant], gpu: Gpu, options: Options) -> Choice:
    select = functools.partial(_select, variants, gpu)
    validate = functools.partial(validated, problem, variants, gpu, options)
    try:
        choice = remembered(
            problem, options, gpu, versions(variants), lambda: select(options), validate
        )
    except NoRoomError:
        # Most of what little is free must be left for the program's own results.
        limit = min(options.workspace_limit, free_bytes(gpu) // 4)
        untimed = dataclasses.replace(options, selection="heuristic", workspace_limit=limit)
        choice = select(untimed, " (no memory free for timing)")
    if choice.route != "reference":
        origin = choice.candidate(problem).origin
        ensure_compiled(choice.call(problem, options), origin, gpu, options)
        for call in choice.postprocessing_calls(problem):
            ensure_compiled(call, Origin.OWN_KERNEL, gpu, options)
    return choice


def choose(problem: Problem, options: Options, slicing: Slicing) -> Choice:
    """How each slice of `problem` runs on CUDA. `options` are the effective ones."""
    if reason := left_to_xla(problem, options):
        return Choice("reference", reason)
    if problem.is_symbolic:
        return _unsupported("its shapes are symbolic")
    if problem.scattered:
        return _unsupported("it is sharded along another axis than the batch")
    problem = problem.one_slice(slicing)
    variants = find_variants(problem, options)
    if not variants:
        return _unsupported(refusal(problem, options))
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
