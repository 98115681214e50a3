"""The forms in which a problem can reach a route."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import handler_accepts
from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.routes import mending, routes_for
from jax_cudnn_ops.routes.rewrites import STAGES, Merit, Rewrite, Rewritten
from jax_cudnn_ops.routes.route import Route


class Variant(NamedTuple):
    """A problem after some rewrites, and the routes that accept it."""

    problem: Problem
    rewrites: tuple[str, ...] = ()
    steps: tuple[Rewritten, ...] = ()
    routes: Sequence[Route] = ()

    @property
    def mendings(self) -> list[mending.Mending]:
        return [step.mending for step in self.steps if step.mending]

    @property
    def traffic(self) -> int:
        return sum(step.traffic for step in self.steps) + sum(map(mending.traffic, self.mendings))

    @property
    def last_resorts(self) -> int:
        return sum(step.merit is Merit.LAST_RESORT for step in self.steps)

    @property
    def version(self) -> int:
        return max([*(step.version for step in self.steps), *(r.version for r in self.routes)])

    @property
    def rank(self) -> tuple[int, ...]:
        """Lower is more promising."""
        excelling = sum(route.excels(self.problem) for route in self.routes)
        # Merits say what cuDNN likes.
        merit = 0 if excelling else sum(step.merit for step in self.steps)
        return self.last_resorts, -excelling, merit, self.traffic


def _can_be_mended(step: Rewritten, options: Options) -> bool:
    """Mending takes a kernel of ours, which has limits of its own."""
    if step.adds_zeros and options.route == "cudnn":
        return False
    return step.mending is None or handler_accepts(mending.call_for(step.mending))


def _rewritings(
    variant: Variant, stages: Sequence[Sequence[Rewrite]], options: Options
) -> Iterator[Variant]:
    yield variant
    for at, stage in enumerate(stages):
        for rewrite in stage:
            step = rewrite(variant.problem)
            if step and _can_be_mended(step, options):
                rewritten = Variant(
                    step.problem, (*variant.rewrites, rewrite.__name__), (*variant.steps, step)
                )
                yield from _rewritings(rewritten, stages[at + 1 :], options)


def find_variants(problem: Problem, options: Options) -> tuple[list[Variant], str]:
    """The variants that some route accepts, most promising first; and if there is none, why."""
    candidates = routes_for(problem, options)
    accepted = []
    for variant in _rewritings(Variant(problem), STAGES, options):
        routes = [
            route
            for route in candidates
            if route.gains_from is None or set(variant.rewrites) <= set(route.gains_from)
            if route.refusal(variant.problem, options) is None
        ]
        if routes:
            routes.sort(key=lambda route: not route.excels(variant.problem))
            accepted.append(variant._replace(routes=routes))
    accepted.sort(key=lambda variant: variant.rank)
    # cuDNN takes the most, and names first what no rewrite can cure.
    general = next(route for route in candidates if route.name == "cudnn")
    return accepted, general.refusal(problem, options) or ""
