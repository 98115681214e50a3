"""Cross-checks a candidate's results against those of candidates that run other code."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.errors import refusable
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.core.route import Candidate
from jax_cudnn_ops.tuning.bench import Bench
from jax_cudnn_ops.tuning.faults import Fault, Faults

_MOST_PEERS = 3


@dataclasses.dataclass(eq=False)
class Built:
    candidate: Candidate
    plan: extension.Plan

    def is_independent_of(self, other: "Built") -> bool:
        return self.candidate.code != other.candidate.code


def _or_itself(built: Built, peers: Iterable[Built]) -> Iterator[Built]:
    remaining = iter(peers)
    # Compared with itself, it still shows what it leaves unwritten.
    yield next(remaining, built)
    yield from itertools.islice(remaining, _MOST_PEERS - 1)


def is_confirmed(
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
