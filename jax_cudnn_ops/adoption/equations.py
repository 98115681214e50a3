"""Finds the replacement for any of lax's equations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_cudnn_ops.adoption import pooling
from jax_cudnn_ops.adoption.convolution import replace_convolution
from jax_cudnn_ops.adoption.replacement import Replacement
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.tuning import lookahead

PRIMITIVES = ("conv_general_dilated", *pooling.PRIMITIVES)
ADOPTED = "jco_adopted"  # The primitive in which `optimize` wraps those.


def _unwrapped(equation: Any) -> tuple[Any, Mapping[str, Any]]:
    """Any equation's primitive and parameters, as they were before adoption."""
    if equation.primitive.name == ADOPTED:
        return equation.params["lax"], dict(equation.params["settings"])
    return equation.primitive, equation.params


def _is_made_by_a_gradient(call: Problem) -> bool:
    gradients = (e for e in lookahead.equations() if _unwrapped(e)[0].name == pooling.GRADIENT)
    found = filter(None, map(replacement_of, gradients))
    return any(call in each.calls and not each.left for each in found)


def replacement_for(
    primitive: Any, operands: Sequence[Any], results: Sequence[Any], params: Mapping[str, Any]
) -> Replacement | None:
    """Takes an equation's primitive and abstract values. None unless it convolves or pools."""
    if primitive.name == "conv_general_dilated":
        replacement = replace_convolution(operands, results[0], params)
    elif primitive.name in pooling.PRIMITIVES:
        replacement = pooling.replace_pooling(primitive, operands, results[0], params)
        # XLA merges the two equal calls, so the maximum then costs nothing.
        if replacement.left == pooling.FUSES and _is_made_by_a_gradient(replacement.calls[0]):
            replacement = replace(replacement, left=None)
    else:
        return None
    if any(
        a.sharding.spec.unreduced or a.manual_axis_type.unreduced for a in (*operands, *results)
    ):
        return replace(replacement, left="it works on unreduced partial sums", fallback=None)
    if any(aval.memory_space != jax.memory.Space.Device for aval in operands):
        return replace(replacement, left="an operand is in host memory", fallback=None)
    return replacement


def replacement_of(equation: Any) -> Replacement | None:
    primitive, params = _unwrapped(equation)
    operands, results = ([v.aval for v in side] for side in (equation.invars, equation.outvars))
    return replacement_for(primitive, operands, results, params)
