"""Chooses without timing, and so alike in every process."""

from collections.abc import Iterator, Sequence
from typing import cast

from jax_cudnn_ops.core.custom_call import handler_accepts
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.core.route import Origin, Route
from jax_cudnn_ops.tuning.bench import Bench, NoRoomError
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.faults import Faults, try_plan
from jax_cudnn_ops.tuning.variants import Variant
from jax_cudnn_ops.tuning.verification import Built, is_confirmed


def _precompiled(
    route: Route, problem: Problem, gpu: Gpu, options: Options, faults: Faults
) -> Iterator[Built]:
    """One candidate for each piece of such code, built when it is asked for."""
    known = set()
    for candidate in route.candidates(problem, options, gpu):
        if candidate.origin is not Origin.PRECOMPILED or candidate.code in known:
            continue
        if plan := try_plan(problem, candidate, gpu, options, faults):
            known.add(candidate.code)
            yield Built(candidate, plan)


def _is_trusted(built: Built, problem: Problem, gpu: Gpu, options: Options, faults: Faults) -> bool:
    """What a library compiles is most often wrong, so only that is checked."""
    if built.candidate.origin is not Origin.LIBRARY_JIT:
        return True
    peers = _precompiled(built.candidate.route, problem, gpu, options, faults)
    try:
        return is_confirmed(built, peers, problem, Bench(problem, gpu), faults)
    except NoRoomError:
        return True  # Otherwise free memory would decide the choice.


def first_trusted(
    variants: Sequence[Variant], gpu: Gpu, options: Options, faults: Faults
) -> Choice | None:
    for variant in variants:
        for candidate in variant.candidates(options, gpu):
            plan = try_plan(variant.problem, candidate, gpu, options, faults)
            if plan and _is_trusted(Built(candidate, plan), variant.problem, gpu, options, faults):
                settings = {**candidate.settings, "workspace": plan.workspace_bytes}
                return Choice(candidate.route.name, "heuristic", variant.rewrites, settings)
    return None


def ahead_of_time(variants: Sequence[Variant], options: Options) -> Choice | None:
    for variant in variants:
        for candidate in variant.candidates(options, None):
            settings = {"workspace": 0, **candidate.settings}
            fits = cast(int, settings["workspace"]) <= options.workspace_limit
            if fits and handler_accepts(candidate.call(variant.problem, options)):
                reason = "heuristic, with no GPU at hand"
                return Choice(candidate.route.name, reason, variant.rewrites, settings)
    return None
