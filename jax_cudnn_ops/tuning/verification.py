"""Verifies a candidate's results: against the definition, or against other candidates'."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.errors import refusable
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.operation import operation_of
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.core.route import Candidate, Origin
from jax_cudnn_ops.tuning.bench import Bench
from jax_cudnn_ops.tuning.compiled_code import digest_of
from jax_cudnn_ops.tuning.faults import Fault, Faults, try_plan
from jax_cudnn_ops.tuning.memory import NoRoomError, allocate
from jax_cudnn_ops.tuning.store import Store

_MOST_PEERS = 3


@dataclasses.dataclass(eq=False)
class Built:
    candidate: Candidate
    plan: extension.Plan

    def is_independent_of(self, other: "Built") -> bool:
        return self.candidate.code != other.candidate.code


def _passes(built: Built, problem: Problem, gpu: Gpu, options: Options, faults: Faults) -> bool:
    check = operation_of(problem).check
    assert check
    with faults.skipping(problem, built.candidate, Fault.RUN):
        cause = check(problem, options, built.plan, functools.partial(allocate, gpu))
        if cause:
            faults.note(problem, built.candidate, Fault.ANSWER, cause)
        return not cause
    return False


def meets_definition(
    candidate: Candidate, problem: Problem, gpu: Gpu, options: Options, faults: Faults
) -> bool:
    """Whether it passes its operation's check. A library's code is checked once, and remembered.

    Short of memory it is checked on a fraction, so that free memory does not decide the choice.
    """
    folder = None if candidate.origin is Origin.OWN_KERNEL else options.cache_dir
    store = Store(folder, "checks") if folder else None
    name = digest_of(extension.plan_key(candidate.call(problem, options).attributes))
    key = {"digest": name, "gpu": gpu.model, "cudnn": gpu.cudnn_version}
    if store and store.read(key, bool):
        return True
    plan = try_plan(problem, candidate, gpu, options, faults)
    if plan is None:
        return False
    try:
        is_right = _passes(Built(candidate, plan), problem, gpu, options, faults)
    except NoRoomError:
        part = problem.fraction()
        if not (part and try_plan(part, candidate, gpu, options, Faults())):
            raise
        return meets_definition(candidate, part, gpu, options, faults)
    if store and is_right:
        store.write(key, True)
    return is_right


def is_trusted(
    candidate: Candidate, problem: Problem, gpu: Gpu, options: Options, faults: Faults
) -> bool:
    """For a candidate that is not timed now. Our own kernels are the same on every stack."""
    if candidate.origin is Origin.OWN_KERNEL or not operation_of(problem).check:
        return True
    return meets_definition(candidate, problem, gpu, options, faults)


def _or_itself(built: Built, peers: Iterable[Built]) -> Iterator[Built]:
    remaining = iter(peers)
    # Compared with itself, it still shows what it leaves unwritten.
    yield next(remaining, built)
    yield from itertools.islice(remaining, _MOST_PEERS - 1)


def agrees_with_peers(
    built: Built,
    peers: Iterable[Built],
    problem: Problem,
    bench: Bench,
    faults: Faults,
) -> bool:
    """Whether a peer agrees. They must be independent of it, and of each other."""

    def agrees(peer: Built) -> bool:
        with refusable():
            return bench.agree(built.plan, peer.plan)
        for suspect in (built, peer):  # To report the one that failed.
            with faults.skipping(problem, suspect.candidate, Fault.RUN):
                bench.time(suspect.plan)
        return False

    def reject(wrong: Built) -> None:
        cause = "its result differs from the other candidates'"
        faults.note(problem, wrong.candidate, Fault.ANSWER, cause)

    disagreeing: list[Built] = []
    for peer in _or_itself(built, peers):
        if agrees(peer):
            for other in disagreeing:
                reject(other)
            return True
        disagreeing.append(peer)
    reject(built)
    return False
