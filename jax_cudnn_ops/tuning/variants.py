"""The forms in which a problem can reach a route."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.routes import routes_for
from jax_cudnn_ops.routes.rewrites import REWRITES, Merit
from jax_cudnn_ops.routes.route import Route


class Variant(NamedTuple):
    """A problem after some rewrites, and the routes that accept it."""

    problem: Problem
    rewrites: tuple[str, ...] = ()
    merits: tuple[Merit, ...] = ()
    traffic: int = 0
    routes: Sequence[Route] = ()

    @property
    def last_resorts(self) -> int:
        return self.merits.count(Merit.LAST_RESORT)


def _rewritings(variant: Variant, names: Sequence[str]) -> Iterator[Variant]:
    yield variant
    for at, name in enumerate(names):
        if step := REWRITES[name](variant.problem):
            rewritten = Variant(
                step.problem,
                (*variant.rewrites, name),
                (*variant.merits, step.merit),
                variant.traffic + step.traffic,
            )
            yield from _rewritings(rewritten, names[at + 1 :])


def find_variants(problem: Problem, options: Options) -> tuple[list[Variant], str]:
    """The variants that some route accepts, most promising first; and if there is none, why."""
    accepted, refusals = [], []
    for variant in _rewritings(Variant(problem), list(REWRITES)):
        verdicts = [(r, r.refusal(variant.problem, options)) for r in routes_for(problem, options)]
        refusals.append(verdicts[-1][1])
        if routes := [route for route, refusal in verdicts if refusal is None]:
            accepted.append(variant._replace(routes=routes))
    accepted.sort(key=lambda variant: (variant.last_resorts, sum(variant.merits), variant.traffic))
    # Routes name first what no rewrite can cure.
    return accepted, refusals[0] or ""
