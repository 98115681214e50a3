"""A stored choice is data. It is checked against its problem before it may run."""

from collections.abc import Sequence
from typing import Any

from jax_cudnn_ops.core.custom_call import handler_accepts
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.variants import Variant


def validated(
    problem: Problem, variants: Sequence[Variant], gpu: Gpu, options: Options, stored: Any
) -> Choice | None:
    """None if its route has withdrawn it. Raises if no tuner could have made it."""
    choice = Choice(**stored)
    if choice.route == "reference":
        return choice
    ways = {(route.name, variant.rewrites) for variant in variants for route in variant.routes}
    if (choice.route, tuple(choice.rewrites)) not in ways:
        raise ValueError("its route does not take the problem")
    call = choice.call(problem, options)
    workspace = call.attributes["workspace"]
    if not (isinstance(workspace, int) and 0 <= workspace <= options.workspace_limit):
        raise ValueError("its workspace is not within the limit")
    if not handler_accepts(call):
        raise ValueError("its settings do not fit the problem")
    return choice if choice.candidate(problem).route.is_current(call, gpu) else None
