"""No candidate is chosen before it has given an independent result on this GPU."""

import functools
import json

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.operation import operation_of
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.core.route import Candidate, Origin
from jax_cudnn_ops.tuning import comparison
from jax_cudnn_ops.tuning.bench import fill_calls
from jax_cudnn_ops.tuning.compiled_code import compile_later, digest_of
from jax_cudnn_ops.tuning.faults import Fault, Faults, try_plan
from jax_cudnn_ops.tuning.memory import NoRoomError, allocate
from jax_cudnn_ops.tuning.store import Store

_VERSION = 2  # Raise it when the checks get stricter, so that what has passed is checked again.


def compile_kernels(problem: Problem, gpu: Gpu, options: Options) -> None:
    """Starts to compile those that timing and checking a problem's candidates will need."""
    operation = operation_of(problem)
    compile_later(fill_calls(problem), gpu)
    if operation.check_of(problem):
        compile_later(operation.check_kernels(problem, options), gpu)
    else:
        compile_later(comparison.compare_calls(problem), gpu)


def compile_reference(problem: Problem, gpu: Gpu) -> None:
    """Starts to compile it, if the check will need one."""
    if not operation_of(problem).check_of(problem):
        comparison.compile_reference(problem, gpu.device)


def _passes(
    candidate: Candidate,
    plan: extension.Plan,
    problem: Problem,
    gpu: Gpu,
    options: Options,
    faults: Faults,
) -> bool:
    with faults.skipping(problem, candidate, Fault.RUN):
        if check := operation_of(problem).check_of(problem):
            cause = check(problem, options, plan, functools.partial(allocate, gpu))
        else:
            cause = comparison.difference(problem, plan, gpu)
        if cause:
            fault = Fault.SPREAD if cause.endswith("holds NaN") else Fault.ANSWER
            faults.note(problem, candidate, fault, cause)
        return not cause
    return False


def _key(candidate: Candidate, problem: Problem, gpu: Gpu, options: Options) -> dict[str, object]:
    attributes = candidate.call(problem, options).attributes
    text = json.dumps({**attributes, "workspace": None}, sort_keys=True)
    if candidate.origin is Origin.OWN_KERNEL:
        text += f"{extension.kernel_key(attributes, gpu.architecture)} {extension.nvrtc_version()}"
    stack = {"gpu": gpu.model, "cudnn": gpu.cudnn_version}
    return {"digest": digest_of(text), **stack, "version": _VERSION}


def is_right(
    candidate: Candidate, problem: Problem, gpu: Gpu, options: Options, faults: Faults
) -> bool:
    """Whether it passes its operation's check. That is done once, and remembered.

    Short of memory it is checked on a fraction, so that free memory does not decide the choice.
    """
    store = Store(options.cache_dir, "checks") if options.cache_dir else None
    key = _key(candidate, problem, gpu, options)
    if store and store.read(key, bool):
        return True
    plan = try_plan(problem, candidate, gpu, options, faults)
    if plan is None:
        return False
    try:
        has_passed = _passes(candidate, plan, problem, gpu, options, faults)
    except NoRoomError:
        if not (part := problem.fraction()):
            raise
        # A kernel's settings may count its tiles, so the part needs its own.
        offered = candidate.route.candidates(part, options, gpu)
        alike = (each for each in (candidate, *offered) if each.code == candidate.code)
        fitting = next((c for c in alike if try_plan(part, c, gpu, options, Faults())), None)
        if fitting is None:
            raise
        return is_right(fitting, part, gpu, options, faults)
    if store and has_passed:
        store.write(key, True)
    return has_passed
