"""A stored choice is data. It is held against its problem before it may run."""

from collections.abc import Sequence
from typing import Any

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import extension, handler_accepts
from jax_cudnn_ops.gpu import Gpu
from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.variants import Variant


def vetted(
    problem: Problem, variants: Sequence[Variant], gpu: Gpu, options: Options, stored: Any
) -> Choice | None:
    """None if its engine has been blocked since. Raises if no tuner could have made it."""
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
    if call.family != "convolution":
        return choice
    stamp = [gpu.cudnn_version, gpu.architecture]
    engine, knobs = stored["settings"]["engine"], stored["settings"]["knobs"]
    if call.attributes["stamp"] != stamp or not all(isinstance(n, int) for n in (engine, *knobs)):
        raise ValueError("it names no engine of this cuDNN")
    return None if extension.is_blocked(call.attributes, *stamp) else choice
