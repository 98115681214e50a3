"""A choice: how one problem will run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax

from jax_cudnn_ops import ffi
from jax_cudnn_ops.config import Options
from jax_cudnn_ops.problem import Problem, Tensor
from jax_cudnn_ops.routes import ROUTES, reference
from jax_cudnn_ops.routes.mending import call_for, mended, mending_of
from jax_cudnn_ops.routes.rewrites import REWRITES, Merit, Rewritten
from jax_cudnn_ops.routes.route import Route

_SHOWN_SETTINGS = ("engine", "TILE", "CHUNK", "LANES", "BANDS", "BLOCKS")


def spell_settings(settings: ffi.Attributes) -> list[str]:
    return [f"{name.lower()} {settings[name]}" for name in _SHOWN_SETTINGS if name in settings]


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
        rewrites = (name.replace("_", " ") for name in self.rewrites)
        return ", ".join([self.reason, *spell_settings(self.settings), *rewrites])

    def _steps(self, problem: Problem) -> list[Rewritten]:
        """The rewrites, and then the route as a step that changes nothing."""
        steps = []
        for name in self.rewrites:
            step = REWRITES[name](problem)
            assert step, f"{name} does not apply to {problem}"
            steps.append(step)
            problem = step.problem
        mending = mending_of(problem) if self._route(problem).adds_zeros else None
        return [*steps, Rewritten(problem, Merit.RIVAL, 0, mending=mending)]

    def _route(self, problem: Problem) -> Route:
        return next(r for r in ROUTES if r.name == self.route and isinstance(problem, r.serves))

    def call(self, problem: Problem, options: Options) -> ffi.Call:
        final = self._steps(problem)[-1].problem
        return self._route(final).call(final, options, self.settings)

    def mending_calls(self, problem: Problem) -> list[ffi.Call]:
        return [call_for(step.mending) for step in self._steps(problem) if step.mending]

    def run(
        self, problem: Problem, options: Options, slicing: ffi.Slicing, *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """The JAX operations that compute `problem` on CUDA, by this choice for its slices."""
        if self.route == "reference":
            return reference.run(problem, *operands, cuda=True)
        steps = self._steps(problem)
        call = self.call(slicing.one_slice(problem), options)
        run: Callable[..., Sequence[jax.Array]]
        run = functools.partial(ffi.run, call, steps[-1].problem, slicing)
        for step in reversed(steps):
            run = functools.partial(step.around, run)
            if step.mending:
                run = functools.partial(mended, step.mending, slicing, run)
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
