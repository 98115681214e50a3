"""Finds the replacement for any of lax's equations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_cudnn_ops.adoption import pooling
from jax_cudnn_ops.adoption.convolution import replace_convolution
from jax_cudnn_ops.adoption.replacement import Replacement

PRIMITIVES = ("conv_general_dilated", *pooling.PRIMITIVES)


def replacement_for(
    primitive: Any, operands: Sequence[Any], results: Sequence[Any], params: Mapping[str, Any]
) -> Replacement | None:
    """Takes an equation's primitive and abstract values. None unless it convolves or pools."""
    if primitive.name == "conv_general_dilated":
        replacement = replace_convolution(operands, results[0], params)
    elif primitive.name in pooling.PRIMITIVES:
        replacement = pooling.replace_pooling(primitive, operands, results[0], params)
    else:
        return None
    if any(
        a.sharding.spec.unreduced or a.manual_axis_type.unreduced for a in (*operands, *results)
    ):
        return replace(replacement, left="it works on unreduced partial sums", fallback=None)
    if any(aval.memory_space != jax.memory.Space.Device for aval in operands):
        return replace(replacement, left="an operand is in host memory", fallback=None)
    return replacement
