"""Checks a plan against the definition of its convolution, by csrc/kernels/convolution/check.cc."""

from collections.abc import Callable
from typing import Any

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.ops.activation.reference import CUDNN_ACTIVATIONS
from jax_cudnn_ops.ops.convolution import cudnn
from jax_cudnn_ops.ops.convolution.problem import Convolution


def check(
    problem: Convolution, options: Options, plan: extension.Plan, allocate: Callable[[int], Any]
) -> str | None:
    is_beyond_cudnn = problem.activation not in (None, *CUDNN_ACTIVATIONS) or problem.padding_mode
    if (
        is_beyond_cudnn
        or problem.is_derivative
        or problem.input_activation
        or len(problem.results) > 1
    ):
        return None  # Only our own kernel runs these, and that is the same on every stack.
    description = {
        **cudnn.ROUTE.describe(problem, options, {}).attributes,
        "features_last": int(problem.features_last),
    }
    memory = allocate(extension.check_bytes(plan, description))
    return extension.check_convolution(plan, description, memory.address)
