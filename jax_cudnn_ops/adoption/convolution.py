"""Which of lax's convolutions `install()` takes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_ops.adoption.replacement import Replacement, Run
from jax_cudnn_ops.core.device_model import H200
from jax_cudnn_ops.core.gpu import hardware_of, local_gpu
from jax_cudnn_ops.core.options import current_options
from jax_cudnn_ops.core.problem import CHANNELS, FLOATS
from jax_cudnn_ops.ops.convolution import fft, reference, run_on_cuda
from jax_cudnn_ops.ops.convolution.equation import Equation, read_convolution
from jax_cudnn_ops.ops.convolution.problem import FEW_CHANNELS, NARROW_CHANNELS, Convolution
from jax_cudnn_ops.ops.convolution.routes import tensor_core, wgmma
from jax_cudnn_ops.ops.primitive import decide
from jax_cudnn_ops.sharding.placement import Placement

_ORDINARY = "XLA runs an ordinary layer as fast, and fuses its bias and ReLU"
_FAST_GROUP_WIDTHS = (8, 16, 32)
# With fewer than this, the launches around a rewrite cost what it saves.
_FEW_PRODUCTS = 5 * 10**8
# A smaller gain may be noise, and does not pay for fixing the layout that XLA would choose.
_LEAST_GAIN = 1.1


def xla_does_as_well(equation: Equation) -> bool:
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


def _is_contested(problem: Convolution) -> bool:
    return any(own.expected_to_win(problem, current_options()) for own in (tensor_core, wgmma))


def _beats_cudnn(equation: Equation, placement: Placement) -> bool:
    """By the tuner's times where it has them. XLA would run cuDNN, and fuse a bias and ReLU."""
    problem, options = equation.problem, current_options()
    if not _is_contested(problem):
        return False
    ours, _, part = decide(problem, options, placement)
    unfused = 0 if equation.is_gradient else 2 * part.results[0].nbytes
    assert isinstance(part, Convolution)
    lost_us = unfused / H200.copied_bytes_a_microsecond
    if ours.route == wgmma.ROUTE.name and wgmma.is_far_ahead(part, options, lost_us):
        return True
    if ours.time_us is None:
        is_clear = equation.is_gradient or tensor_core.is_far_ahead(problem)
        return ours.route == tensor_core.ROUTE.name and is_clear
    theirs = decide(problem, replace(options, route="cudnn"), placement).choice
    if theirs.time_us is None:
        return True
    hardware = hardware_of(local_gpu(placement.devices))
    added = ours.overhead_us(part, hardware) + unfused / hardware.copied_bytes_a_microsecond
    return _LEAST_GAIN * ours.time_us + added < theirs.time_us


def _wins(equation: Equation, placement: Placement) -> bool:
    if equation.problem.groups > 1 and current_options().route != "reference":
        # An ensemble's members are groups, and XLA gathers them where nothing needs to move.
        partition = placement.partition(equation.problem)
        if not isinstance(partition, str) and CHANNELS in partition.axes:
            return True
    return _beats_cudnn(equation, placement)


def _needs_replacing(equation: Equation, operand_dtype: Any) -> bool:
    """Whether even plain JAX does better than lax's own lowering."""
    problem = equation.problem
    is_refused = reference.xla_refuses(problem) or jnp.issubdtype(operand_dtype, jnp.integer)
    return not problem.is_symbolic and (is_refused or fft.suits(problem, current_options()))


def _why_convolution_stays(equation: Equation, operand_dtype: Any) -> str | None:
    if jnp.issubdtype(operand_dtype, jnp.complexfloating):
        return "lax splits it into three real convolutions, which install() treats as any others"
    if equation.dtype not in FLOATS or operand_dtype != equation.dtype:
        return f"install() takes floats of one type, not {operand_dtype} into {equation.dtype}"
    if not equation.problem.is_symbolic and xla_does_as_well(equation):
        return _ORDINARY
    return None


def replace_convolution(
    operands: Sequence[Any], result: Any, params: Mapping[str, Any]
) -> Replacement:
    lhs, rhs = operands
    equation = read_convolution(lhs, rhs, result, **params)
    if wgmma.wants_channels_last(equation.problem, current_options()):
        # XLA does so with its own, and cancels the transposes between such layers.
        equation = equation.with_problem(channels_last=True)
    problem = equation.problem
    if problem.uses_tf32 and problem.groups in (problem.channels, problem.features):
        # XLA filters single channels without tensor cores, and so in full precision. That
        # keeps `conv_general_dilated_patches` exact.
        problem = replace(problem, precision="highest")

    def around(runs: Sequence[Run], *arrays: jax.Array) -> jax.Array:
        return equation.evaluate(lambda *pair: runs[0](*pair)[0], *arrays)

    if not _needs_replacing(equation, lhs.dtype):
        left = _why_convolution_stays(equation, lhs.dtype)
        replacement = Replacement(problem, left, [problem], around)
        if left != _ORDINARY:
            return replacement
        wins = functools.partial(_wins, equation)
        return replace(replacement, wins=wins, is_contested=_is_contested(problem))
    by_xla = functools.partial(run_on_cuda, problem, current_options())
    return Replacement(problem, None, [problem], around, functools.partial(around, [by_xla]))
