"""The forms in which a problem can reach a route."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_cudnn_ops.core.custom_call import handler_accepts
from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.operation import operation_of
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.core.rewrite import Postprocess, Priority, Rewrite, Rewritten
from jax_cudnn_ops.core.route import Candidate, Origin, Route, Versioned

# No kernel moves its tensors this many times as fast as XLA copies them.
_BEYOND_A_COPY = 1.5


class Variant(NamedTuple):
    """A problem after some rewrites, and the routes that accept it."""

    problem: Problem
    rewrites: tuple[str, ...] = ()
    steps: tuple[Rewritten, ...] = ()
    routes: Sequence[Route] = ()

    @property
    def postprocesses(self) -> list[Postprocess]:
        return [step.postprocess for step in self.steps if step.postprocess]

    @property
    def traffic(self) -> int:
        steps = sum(step.traffic for step in self.steps)
        return steps + sum(postprocess.traffic for postprocess in self.postprocesses)

    def overhead_us(self, hardware: DeviceModel) -> float:
        """What the operations around the route's own call cost."""
        launches = sum(step.traffic > 0 for step in self.steps)
        launches += sum(postprocess.launches for postprocess in self.postprocesses)
        copying = self.traffic / hardware.copied_bytes_a_microsecond
        return copying + launches * hardware.launch_microseconds

    def least_us(self, hardware: DeviceModel) -> float:
        """A time that none of its routes beats, with that overhead."""
        moving = hardware.least_copy_us(self.problem.nbytes) / _BEYOND_A_COPY
        computing = min(route.least_us(self.problem, hardware) for route in self.routes)
        return self.overhead_us(hardware) + max(moving, computing)

    @property
    def last_resorts(self) -> int:
        return sum(step.priority is Priority.LAST_RESORT for step in self.steps)

    @property
    def rank(self) -> tuple[int, ...]:
        """Lower is more promising."""
        excelling = sum(route.excels(self.problem) for route in self.routes)
        # Priorities are set for the general route, so they do not apply where another excels.
        priority = 0 if excelling else sum(step.priority for step in self.steps)
        return self.last_resorts, -excelling, priority, self.traffic

    def rivals_of_fusing(self, route: Route) -> int:
        steps = (step for name, step in zip(self.rewrites, self.steps) if name in route.fuses)
        return max((step.rivals_of_fusing for step in steps), default=0)

    def candidates(self, options: Options, gpu: Gpu | None) -> Iterator[Candidate]:
        limits = (step.most_candidates for step in self.steps if options.selection == "autotune")
        most = min(filter(None, limits), default=None)
        for route in self.routes:
            offered = route.candidates(self.problem, options, gpu)[:most]
            if options.selection == "autotune" and (rivals := self.rivals_of_fusing(route)):
                offered = offered[:rivals]
            is_futile = self.problem.is_tiny and options.selection == "autotune"
            if is_futile and offered and offered[0].origin is Origin.OWN_KERNEL:
                # The second is there in case the first is wrong. More would only take time.
                codes = list(dict.fromkeys(each.code for each in offered))[:2]
                offered = [each for each in offered if each.code in codes]
            yield from offered


def _is_allowed(step: Rewritten, options: Options) -> bool:
    if step.auto_only and options.route != "auto":
        return False
    return step.postprocess is None or handler_accepts(step.postprocess.call)


def _rewritings(
    variant: Variant, stages: Sequence[Sequence[Rewrite]], options: Options
) -> Iterator[Variant]:
    yield variant
    for at, stage in enumerate(stages):
        for rewrite in stage:
            step = rewrite.apply(variant.problem)
            if step and _is_allowed(step, options):
                rewritten = Variant(
                    step.problem, (*variant.rewrites, rewrite.name), (*variant.steps, step)
                )
                yield from _rewritings(rewritten, stages[at + 1 :], options)


def _routes(problem: Problem, options: Options) -> list[Route]:
    routes = operation_of(problem).routes
    return [route for route in routes if options.route in ("auto", route.name)]


def find_variants(problem: Problem, options: Options) -> list[Variant]:
    """The variants that some route accepts, the most promising first."""
    accepted = []
    for variant in _rewritings(Variant(problem), operation_of(problem).stages, options):
        routes = [
            route
            for route in _routes(problem, options)
            if route.gains_from is None or set(variant.rewrites) <= set(route.gains_from)
            if route.refusal(variant.problem, options) is None
        ]
        if routes:
            routes.sort(key=lambda route: not route.excels(variant.problem))
            accepted.append(variant._replace(routes=routes))
    return sorted(accepted, key=lambda variant: variant.rank)


def without_needless_passes(variants: Sequence[Variant]) -> list[Variant]:
    """No route is left on a rewrite whose pass it fuses in another variant."""

    def is_needless(route: Route, variant: Variant) -> bool:
        others = [other.rewrites for other in variants if route in other.routes]
        fused = {
            name
            for name, step in zip(variant.rewrites, variant.steps)
            if name in route.fuses and (route.estimates_fusing or not step.rivals_of_fusing)
        }
        return any(name not in rewrites for name in fused for rewrites in others)

    return [v._replace(routes=[r for r in v.routes if not is_needless(r, v)]) for v in variants]


def refusal(problem: Problem, options: Options) -> str:
    """Why a problem has no variant."""
    routes = sorted(_routes(problem, options), key=lambda route: not route.is_general)
    reasons = filter(None, (route.refusal(problem, options) for route in routes))
    return next(reasons, f"route={options.route!r} has no {problem.name}")


def versions(variants: Sequence[Variant]) -> dict[str, int]:
    """Those of the routes and rewrites among which a choice is made."""
    rewrites = operation_of(variants[0].problem).rewrites
    used: dict[str, Versioned] = {r.name: r for variant in variants for r in variant.routes}
    used |= {name: rewrites[name] for variant in variants for name in variant.rewrites}
    return {name: each.version for name, each in used.items()}
