"""Finds the fastest of a problem's variants, counting what their rewrites add."""

import math
import time
from collections.abc import Sequence

from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.route import Origin
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.faults import Faults
from jax_cudnn_ops.tuning.timing import Timer
from jax_cudnn_ops.tuning.variants import Variant, without_needless_passes

# Under "autotune", when the remaining variants are dropped. Compiling our kernels does not count.
_SECONDS_A_PROBLEM = 0.9
# A slow library uses that time up. So a kernel that might be this much faster still gets its turn.
_FAR_AHEAD = 4
# When no more candidates are started, unless none has run yet. What is under way then, and the
# winner's check, must fit in the rest of ten seconds.
_SECONDS_TO_DEADLINE = 6


def fastest(
    variants: Sequence[Variant], gpu: Gpu, options: Options, faults: Faults
) -> Choice | None:
    """The fastest candidate whose results were confirmed."""
    best, best_cost, seconds, is_specialised = None, math.inf, 0.0, False
    hardware, deadline = gpu.hardware, time.monotonic() + _SECONDS_TO_DEADLINE
    for variant, needed in zip(variants, without_needless_passes(variants)):
        is_pruned = best is not None and options.selection != "exhaustive"
        if (is_pruned and variant.last_resorts) or (best and time.monotonic() > deadline):
            break
        is_late = is_pruned and seconds > _SECONDS_A_PROBLEM
        margin = _FAR_AHEAD if is_late else 1
        overhead = variant.overhead_us(hardware)
        hopeful = [
            route
            for route in (needed if is_pruned else variant).routes
            if not (route.is_general and (is_specialised or is_late))
            if variant._replace(routes=[route]).least_us(hardware) < best_cost / margin
        ]
        if not hopeful:
            continue
        timer = Timer(variant._replace(routes=hopeful), gpu, options, faults, deadline)
        start = time.monotonic()
        winner = timer.winner(best_cost - overhead)
        seconds += time.monotonic() - start
        del timer  # The next one needs its device memory.
        if winner:
            route, time_us = winner.candidate.route, round(winner.time_us, 2)
            settings = {**winner.candidate.settings, "workspace": winner.plan.workspace_bytes}
            best = Choice(route.name, "fastest timed", variant.rewrites, settings, time_us)
            best_cost = winner.time_us + overhead
            # A library's other variants rarely beat code that it compiled for this very problem.
            is_compiled = winner.candidate.origin is Origin.LIBRARY_JIT
            is_specialised |= is_compiled and options.selection != "exhaustive"
    return best
