"""A choice: how one problem will run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax

from jax_cudnn_ops import ffi
from jax_cudnn_ops.config import Options
from jax_cudnn_ops.problem import Problem, Tensor
from jax_cudnn_ops.routes import ROUTES, reference
from jax_cudnn_ops.routes.mending import Mending, call_for, mended, mending_of
from jax_cudnn_ops.routes.rewrites import REWRITES, Merit, Rewritten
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
        shown = {
            "engine": "engine",
            "TILE": "tile",
            "CHUNK": "chunk",
            "LANES": "lanes",
            "BANDS": "bands",
            "BLOCKS": "blocks",
        }
        settings = [
            f"{word} {self.settings[key]}" for key, word in shown.items() if key in self.settings
        ]
        return ", ".join(
            [self.reason, *settings, *(name.replace("_", " ") for name in self.rewrites)]
        )

    def _steps(self, problem: Problem) -> list[Rewritten]:
        """The rewrites, and then the route as a step that changes nothing."""
        steps = []
        for name in self.rewrites:
            step = REWRITES[name](problem)
            assert step, f"{name} does not apply to {problem}"
            steps.append(step)
            problem = step.problem
        adds_zeros = self._route(problem).adds_zeros
        return [*steps, Rewritten(problem, Merit.RIVAL, 0, adds_zeros=adds_zeros)]

    def _route(self, problem: Problem) -> Route:
        return next(r for r in ROUTES if r.name == self.route and isinstance(problem, r.serves))

    def calls(self, problem: Problem, options: Options) -> list[ffi.Call]:
        """The route's call, and any that mend its result."""
        steps = self._steps(problem)
        final = steps[-1].problem
        mendings = filter(None, _mendings(problem, steps))
        return [self._route(final).call(final, options, self.settings), *map(call_for, mendings)]

    def run(
        self, problem: Problem, options: Options, slicing: ffi.Slicing, *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """The JAX operations that compute `problem` on CUDA, by this choice for its slices."""
        if self.route == "reference":
            return reference.run(problem, *operands, cuda=True)
        steps = self._steps(problem)
        call = self.calls(slicing.one_slice(problem), options)[0]
        run: Callable[..., Sequence[jax.Array]]
        run = functools.partial(ffi.run, call, steps[-1].problem, slicing)
        for step, mending in reversed(list(zip(steps, _mendings(problem, steps)))):
            run = functools.partial(step.around, run)
            if mending:
                run = functools.partial(mended, mending, slicing, run)
        if slicing.shards == 1:
            return run(*operands)
        results = run(*map(_whole_if_unbatched, operands, problem.operands))
        return list(map(_whole_if_unbatched, results, problem.results))


def _whole_if_unbatched(array: jax.Array, tensor: Tensor) -> jax.Array:
    """Gathers a sharded filter once. Otherwise XLA would share out each step of a rewrite."""
    mesh = jax.typeof(array).sharding.mesh
    if tensor.batched or not mesh.auto_axes:
        return array
    return jax.lax.with_sharding_constraint(array, jax.NamedSharding(mesh, jax.P()))


def _mendings(problem: Problem, steps: Sequence[Rewritten]) -> list[Mending | None]:
    """For each step that adds zeros, the mending of the problem that it started from."""
    befores = [problem, *(step.problem for step in steps)]
    return [mending_of(old) if step.adds_zeros else None for old, step in zip(befores, steps)]
