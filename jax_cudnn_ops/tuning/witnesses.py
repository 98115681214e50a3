"""Holds a candidate's results against those of independent ones."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from jax_cudnn_ops.errors import refusable
from jax_cudnn_ops.ffi import Attributes, extension
from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.routes.route import Route
from jax_cudnn_ops.tuning.bench import Bench
from jax_cudnn_ops.tuning.faults import Fault, Faults

_MOST_WITNESSES = 3


@dataclasses.dataclass(eq=False)
class Candidate:
    route: Route
    settings: Attributes
    plan: extension.Plan

    def is_independent_of(self, other: "Candidate") -> bool:
        return code_of(self.settings) != code_of(other.settings)


def code_of(settings: Attributes) -> list[object]:
    """Different knobs of one engine, or launches of one kernel, would share its faults."""
    return [value for name, value in settings.items() if name == "engine" or name.isupper()]


def _or_itself(candidate: Candidate, witnesses: Iterable[Candidate]) -> Iterator[Candidate]:
    remaining = iter(witnesses)
    # Compared with itself, it still shows what it leaves unwritten.
    yield next(remaining, candidate)
    yield from itertools.islice(remaining, _MOST_WITNESSES - 1)


def is_confirmed(
    candidate: Candidate,
    witnesses: Iterable[Candidate],
    problem: Problem,
    bench: Bench,
    faults: Faults,
) -> bool:
    """Whether a witness agrees. They must be independent of it, and of each other."""

    def agrees(witness: Candidate) -> bool:
        with refusable():
            return bench.agree(candidate.plan, witness.plan)
        for suspect in (candidate, witness):  # To report the one that failed.
            with faults.skipping(problem, suspect.settings, Fault.RUN):
                bench.time(suspect.plan)
        return False

    def overrule(loser: Candidate) -> None:
        cause = "its result differs from the other candidates'"
        faults.note(problem, loser.settings, Fault.ANSWER, cause)

    dissenters: list[Candidate] = []
    for witness in _or_itself(candidate, witnesses):
        if agrees(witness):
            for dissenter in dissenters:
                overrule(dissenter)
            return True
        dissenters.append(witness)
    overrule(candidate)
    return False
