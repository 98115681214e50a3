"""What a rewrite gives, and what rewrites share."""

import dataclasses
import enum
from collections.abc import Callable, Sequence

import jax

from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.routes.mending import Mending

Arrays = Sequence[jax.Array]


class Merit(enum.IntEnum):
    PREFERRED = -1  # Usually faster, so the choice where nothing is timed.
    RIVAL = 0  # Worth timing.
    LAST_RESORT = 1  # Only for problems that nothing else runs.


@dataclasses.dataclass(frozen=True)
class Rewritten:
    problem: Problem
    merit: Merit
    # Bytes that the JAX operations around the new problem read and write.
    traffic: int
    # around(run, *operands), where `run` takes the new problem's operands and gives its results.
    around: Callable[..., Arrays] = lambda run, *operands: run(*operands)
    # The new filter has zeros that the old one lacks, and zero times infinity is not zero.
    adds_zeros: bool = False
    mending: Mending | None = None  # Of the old problem, where those zeros can reach its result.
    widens: bool = False  # It moves positions or groups into the channels.

    @property
    def version(self) -> int:
        """As a route's."""
        return 2 if self.widens else 1


def copying_all(problem: Problem) -> int:
    return 2 * sum(tensor.nbytes for tensor in problem.tensors)
