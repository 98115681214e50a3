"""What a route is."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import Attributes, Call
from jax_cudnn_ops.gpu import Gpu
from jax_cudnn_ops.problem import FLOATS, Problem

INDEX_LIMIT = 2**31


def _one_way(problem: Any, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    return [{}]


@dataclasses.dataclass(frozen=True)
class Route:
    """One way to run one class of problems, as a single custom call."""

    name: str
    serves: type[Problem]
    # Why the route cannot run a problem, or None.
    refusal: Callable[[Any, Options], str | None]
    # The call that runs a problem with one candidate's settings.
    describe: Callable[[Any, Options, Attributes], Call]
    # Settings to choose from, the most promising first. `gpu` is None when lowering ahead of time.
    candidates: Callable[[Any, Options, Gpu | None], Sequence[Attributes]] = _one_way
    # Whether it is expected to beat the others, which puts it first.
    excels: Callable[[Any], bool] = lambda problem: False
    # A time that no candidate beats, in microseconds. The tuner skips a route that cannot win.
    least_us: Callable[[Any], float] = lambda problem: 0
    # The only rewrites that it needs or gains from, if not all.
    gains_from: Sequence[str] | None = None
    # It multiplies by zeros that the filter lacks, so its results need mending.
    adds_zeros: bool = False
    # Part of the cache key of each problem that it accepts. Raise it past every other route's and
    # rewrite's when a stored choice would mean something else, or be outdone.
    version: int = 1

    def call(self, problem: Problem, options: Options, settings: Attributes) -> Call:
        return complete_call(self.describe(problem, options, settings), problem, settings)


def complete_call(call: Call, problem: Problem, settings: Attributes) -> Call:
    """Adds the settings, and what every handler needs."""
    common: Attributes = {
        "problem": str(problem),
        "slice_bytes": [tensor.nbytes for tensor in problem.tensors],
    }
    return Call(call.family, {**common, **call.attributes, **settings})


def first_reason(reasons: dict[str, bool]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def fixed_function_limits(problem: Problem) -> dict[str, bool]:
    """What cuDNN's pooling, softmax, LRN and activations all refuse."""
    return {
        f"cuDNN has no {problem.name} for {problem.dtype}": problem.dtype not in FLOATS,
        f"cuDNN has no forward-mode derivative of {problem.name}": problem.kind == "tangent",
        "cuDNN takes under 2^31 elements a sample": any(
            tensor.size >= INDEX_LIMIT for tensor in problem.tensors
        ),
    }


def lift(sizes: Sequence[int], rank: int, filler: int) -> list[int]:
    """Per-axis sizes, with unit axes in front up to `rank`."""
    return [filler] * (rank - len(sizes)) + list(sizes)


def lift_shape(shape: Sequence[int]) -> list[int]:
    """A tensor's shape with at least the two spatial axes that cuDNN wants."""
    return [*shape[:2], *lift(shape[2:], 2, 1)]
