"""Routes, and the candidates that they offer the tuner."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_cudnn_ops.core.custom_call import Attributes, Call, complete_call
from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem

Arrays = Sequence[jax.Array]


class Origin(enum.Enum):
    """Where a candidate's machine code comes from, which says what trying it costs."""

    PRECOMPILED = enum.auto()  # It ships with a library.
    LIBRARY_JIT = enum.auto()  # A library compiles it when its plan is made.
    OWN_KERNEL = enum.auto()  # NVRTC compiles our source, which can run in the background.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Versioned:
    """A problem is tuned again when it gains a route or rewrite, or one of its own changes."""

    # Raise it when a stored choice would mean something else, or be outdone.
    version: int = 1


def _one_way(problem: Any, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    return [{}]


@dataclasses.dataclass(frozen=True)
class Route(Versioned):
    """One way to run an operation as a single custom call. Stored choices hold its name."""

    name: str
    # Why the route cannot run a problem, or None.
    refusal: Callable[[Any, Options], str | None]
    # The call that runs a problem with one candidate's settings.
    describe: Callable[[Any, Options, Attributes], Call]
    # Settings to choose from, the most promising first. `gpu` is None when lowering ahead of time.
    propose: Callable[[Any, Options, Gpu | None], Sequence[Attributes]] = _one_way
    origin: Callable[[Attributes], Origin] = lambda settings: Origin.OWN_KERNEL
    # The settings that name a candidate's code. Candidates that agree in them share their faults.
    naming: Sequence[str] = ()
    # Whether a call made from stored settings may still run. Raises if no tuner could have made it.
    is_current: Callable[[Call, Gpu], bool] = lambda call, gpu: True
    # Whether it is expected to beat the others, which puts it first.
    excels: Callable[[Any], bool] = lambda problem: False
    # A time that no candidate beats, in microseconds. The tuner skips a route that cannot win.
    least_us: Callable[[Any, DeviceModel], float] = lambda problem, hardware: 0
    # The only rewrites that it needs or gains from, if not all.
    gains_from: Sequence[str] | None = None
    # Rewrites whose passes it can do without. Where it does, it gains nothing from them.
    fuses: Sequence[str] = ()
    # It refuses what it would run faster unfused, so those rewrites are no rivals of its own.
    estimates_fusing: bool = False
    # It takes the most problems, so its refusal best explains why nothing runs one.
    is_general: bool = False

    def call(self, problem: Problem, options: Options, settings: Attributes) -> Call:
        return complete_call(self.describe(problem, options, settings), problem, settings)

    def candidates(self, problem: Problem, options: Options, gpu: Gpu | None) -> list["Candidate"]:
        return [Candidate(self, settings) for settings in self.propose(problem, options, gpu)]


@dataclasses.dataclass(frozen=True)
class Candidate:
    route: Route
    settings: Attributes

    @property
    def origin(self) -> Origin:
        return self.route.origin(self.settings)

    @property
    def name(self) -> str:
        """As "engine 47", or "tile [1, 2, 2], lanes 8". Empty where a route has one candidate."""
        named = (name for name in self.route.naming if name in self.settings)
        return ", ".join(f"{name.lower()} {self.settings[name]}" for name in named)

    @property
    def code(self) -> tuple[str, str]:
        return self.route.name, self.name

    def call(self, problem: Problem, options: Options) -> Call:
        return self.route.call(problem, options, self.settings)


def first_reason(reasons: dict[str, bool]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)
