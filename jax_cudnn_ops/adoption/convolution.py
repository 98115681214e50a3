"""Which of lax's convolutions `install()` takes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_ops.adoption.replacement import Replacement, Run
from jax_cudnn_ops.core.options import current_options
from jax_cudnn_ops.core.problem import FLOATS
from jax_cudnn_ops.ops.convolution import fft, reference, run_on_cuda
from jax_cudnn_ops.ops.convolution.equation import Equation, read_convolution
from jax_cudnn_ops.ops.convolution.problem import FEW_CHANNELS, NARROW_CHANNELS

_FAST_GROUP_WIDTHS = (8, 16, 32)
# With fewer than this, the launches around a rewrite cost what it saves.
_FEW_PRODUCTS = 5 * 10**8


def _xla_does_as_well(equation: Equation) -> bool:
    problem = equation.problem
    narrow, wide = problem.group_widths
    if problem.rank > 2 or problem.low != problem.high or equation.is_of_transposed_layer:
        return False
    if equation.is_gradient:
        # There is nothing to fuse, so all but the plainest are taken.
        plain = problem.groups == 1 and problem.span == problem.window
        return plain and narrow >= (FEW_CHANNELS if problem.rank == 2 else NARROW_CHANNELS + 1)
    # A forward pass of ours must make up for the bias and ReLU that XLA would have fused.
    if problem.groups > 1:
        return (narrow == wide and wide in _FAST_GROUP_WIDTHS) or narrow > NARROW_CHANNELS
    return narrow >= FEW_CHANNELS or (wide >= FEW_CHANNELS and problem.products < _FEW_PRODUCTS)


def _needs_replacing(equation: Equation, operand_dtype: Any) -> bool:
    """Whether even plain JAX does better than lax's own lowering."""
    problem = equation.problem
    is_refused = reference.xla_refuses(problem) or jnp.issubdtype(operand_dtype, jnp.integer)
    return not problem.is_symbolic and (is_refused or fft.suits(problem, current_options()))


def _why_convolution_stays(equation: Equation, operand_dtype: Any) -> str | None:
    if equation.dtype not in FLOATS or operand_dtype != equation.dtype:
        return f"install() takes floats of one type, not {operand_dtype} into {equation.dtype}"
    if not equation.problem.is_symbolic and _xla_does_as_well(equation):
        return "XLA runs an ordinary layer as fast, and fuses its bias and ReLU"
    return None


def replace_convolution(
    operands: Sequence[Any], result: Any, params: Mapping[str, Any]
) -> Replacement:
    lhs, rhs = operands
    equation = read_convolution(lhs, rhs, result, **params)
    problem = equation.problem
    if problem.uses_tf32 and problem.groups in (problem.channels, problem.features):
        # XLA filters single channels without tensor cores, and so in full precision. That
        # keeps `conv_general_dilated_patches` exact.
        problem = replace(problem, precision="highest")

    def around(runs: Sequence[Run], *arrays: jax.Array) -> jax.Array:
        return equation.evaluate(lambda *pair: runs[0](*pair)[0], *arrays)

    if not _needs_replacing(equation, lhs.dtype):
        return Replacement(problem, _why_convolution_stays(equation, lhs.dtype), [problem], around)
    by_xla = functools.partial(run_on_cuda, problem, current_options())
    return Replacement(problem, None, [problem], around, functools.partial(around, [by_xla]))
