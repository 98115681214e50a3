"""Chooses without a stopwatch, and so alike in every process."""

from collections.abc import Iterator, Sequence
from typing import cast

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import Attributes, handler_accepts
from jax_cudnn_ops.gpu import Gpu
from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.routes.route import Route
from jax_cudnn_ops.tuning.bench import Bench, NoRoomError
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.faults import Faults, try_plan
from jax_cudnn_ops.tuning.variants import Variant
from jax_cudnn_ops.tuning.witnesses import Candidate, code_of, is_confirmed


def _in_order(
    variants: Sequence[Variant], gpu: Gpu | None, options: Options
) -> Iterator[tuple[Variant, Route, Attributes]]:
    for variant in variants:
        for route in variant.routes:
            for settings in route.candidates(variant.problem, options, gpu):
                yield variant, route, settings


def _precompiled(
    route: Route, problem: Problem, gpu: Gpu, options: Options, faults: Faults
) -> Iterator[Candidate]:
    """One candidate of each such engine, built when it is asked for."""
    known: list[object] = []
    for settings in route.candidates(problem, options, gpu):
        if settings["compiles"] or code_of(settings) in known:
            continue
        if plan := try_plan(route, problem, settings, gpu, options, faults):
            known.append(code_of(settings))
            yield Candidate(route, settings, plan)


def _is_trusted(
    candidate: Candidate, problem: Problem, gpu: Gpu, options: Options, faults: Faults
) -> bool:
    """Engines that compile are the ones most often wrong, so only they are checked."""
    if not candidate.settings.get("compiles"):
        return True
    witnesses = _precompiled(candidate.route, problem, gpu, options, faults)
    try:
        return is_confirmed(candidate, witnesses, problem, Bench(problem, gpu), faults)
    except NoRoomError:
        return True  # Otherwise free memory would decide the choice.


def first_trusted(
    variants: Sequence[Variant], gpu: Gpu, options: Options, faults: Faults
) -> Choice | None:
    for variant, route, settings in _in_order(variants, gpu, options):
        plan = try_plan(route, variant.problem, settings, gpu, options, faults)
        if plan and _is_trusted(
            Candidate(route, settings, plan), variant.problem, gpu, options, faults
        ):
            settings = {**settings, "workspace": plan.workspace_bytes}
            return Choice(route.name, "heuristic", variant.rewrites, settings)
    return None


def ahead_of_time(variants: Sequence[Variant], options: Options) -> Choice | None:
    for variant, route, settings in _in_order(variants, None, options):
        fits = cast(int, settings.get("workspace", 0)) <= options.workspace_limit
        if fits and handler_accepts(route.call(variant.problem, options, settings)):
            reason = "heuristic, with no GPU at hand"
            return Choice(route.name, reason, variant.rewrites, {"workspace": 0, **settings})
    return None
