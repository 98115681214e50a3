"""Finds the fastest of a problem's variants, counting what their rewrites add."""

import math
import time
from collections.abc import Sequence

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.gpu import Gpu
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.faults import Faults
from jax_cudnn_ops.tuning.heat import BYTES_A_MICROSECOND, Heat
from jax_cudnn_ops.tuning.variants import Variant

# Under "autotune", when the remaining variants are dropped. Compiling our kernels does not count.
_SECONDS_A_PROBLEM = 0.9
_MICROSECONDS_A_LAUNCH = 2


def _overhead_us(variant: Variant) -> float:
    """What the operations around a variant's call should take."""
    # Mending launches two kernels of its own.
    launches = sum(step.traffic > 0 for step in variant.steps) + 2 * len(variant.mendings)
    return variant.traffic / BYTES_A_MICROSECOND + _MICROSECONDS_A_LAUNCH * launches


def race(variants: Sequence[Variant], gpu: Gpu, options: Options, faults: Faults) -> Choice | None:
    """The fastest confirmed candidate."""
    best, best_cost, seconds = None, math.inf, 0.0
    for variant in variants:
        # An engine that compiles is specialised to the problem, and other variants rarely beat it.
        settled = best and (
            variant.last_resorts or best.settings.get("compiles") or seconds > _SECONDS_A_PROBLEM
        )
        if settled and options.selection != "exhaustive":
            break
        overhead = _overhead_us(variant)
        floor = sum(t.nbytes for t in variant.problem.tensors) / BYTES_A_MICROSECOND / 1.5
        hopeful = [
            route
            for route in variant.routes
            if overhead + max(floor, route.least_us(variant.problem)) < best_cost
        ]
        if not hopeful:
            continue
        heat = Heat(variant._replace(routes=hopeful), gpu, options, faults)
        start = time.monotonic()
        winner = heat.winner(best_cost - overhead)
        seconds += time.monotonic() - start
        del heat  # The next one needs its device memory.
        if winner and winner.cost_us + overhead < best_cost:
            settings = {**winner.settings, "workspace": winner.plan.workspace_bytes}
            time_us = round(winner.time_us, 2)
            best = Choice(winner.route.name, "fastest timed", variant.rewrites, settings, time_us)
            best_cost = winner.cost_us + overhead
    return best
