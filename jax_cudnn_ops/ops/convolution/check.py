"""Checks a plan against the definition of its convolution, by csrc/kernels/convolution/check.cc."""

from collections.abc import Callable
from typing import Any

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.ops.convolution import cudnn
from jax_cudnn_ops.ops.convolution.problem import Convolution


def check(
    problem: Convolution, options: Options, plan: extension.Plan, allocate: Callable[[int], Any]
) -> str | None:
    description = {
        **cudnn.ROUTE.describe(problem, options, {}).attributes,
        "features_last": int(problem.features_last),
    }
    memory = allocate(extension.check_bytes(plan, description))
    return extension.check_convolution(plan, description, memory.address)
