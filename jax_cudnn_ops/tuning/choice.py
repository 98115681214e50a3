"""A choice: how one problem will run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax

from jax_cudnn_ops import ffi
from jax_cudnn_ops.config import Options
from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.routes import reference, routes_for
from jax_cudnn_ops.routes.rewrites import REWRITES, Rewritten
from jax_cudnn_ops.routes.route import Route


@dataclasses.dataclass(frozen=True)
class Choice:
    route: str
    reason: str
    rewrites: Sequence[str] = ()
    settings: ffi.Attributes = dataclasses.field(default_factory=dict)
    time_us: float | None = None
    # The reference runs because nothing else can, which `strict` forbids.
    unsupported: bool = False

    @property
    def summary(self) -> str:
        shown = {"engine": "engine", "TILE": "tile", "LANES": "lanes"}
        settings = [
            f"{word} {self.settings[key]}" for key, word in shown.items() if key in self.settings
        ]
        return ", ".join(
            [self.reason, *settings, *(name.replace("_", " ") for name in self.rewrites)]
        )

    def _steps(self, problem: Problem) -> list[Rewritten]:
        steps = []
        for name in self.rewrites:
            step = REWRITES[name](problem)
            assert step, f"{name} does not apply to {problem}"
            steps.append(step)
            problem = step.problem
        return steps

    def _route(self, problem: Problem, options: Options) -> Route:
        return next(route for route in routes_for(problem, options) if route.name == self.route)

    def call(self, problem: Problem, options: Options) -> ffi.Call:
        steps = self._steps(problem)
        final = steps[-1].problem if steps else problem
        return self._route(final, options).call(final, options, self.settings)

    def run(
        self, problem: Problem, options: Options, slicing: ffi.Slicing, *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """The JAX operations that compute `problem` on CUDA, by this choice for its slices."""
        if self.route == "reference":
            return reference.run(problem, *operands, cuda=True)
        steps = self._steps(problem)
        call = self.call(one_slice(problem, slicing), options)
        run: Callable[..., Sequence[jax.Array]]
        run = functools.partial(ffi.run, call, steps[-1].problem if steps else problem, slicing)
        for step in reversed(steps):
            run = functools.partial(step.around, run)
        return run(*operands)


def one_slice(problem: Problem, slicing: ffi.Slicing) -> Problem:
    if slicing.slices == 1:
        return problem
    return dataclasses.replace(problem, batch=problem.batch // slicing.slices, sliced=True)
