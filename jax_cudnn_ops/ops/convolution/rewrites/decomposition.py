"""Rewrites into a bare convolution and some plain JAX."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax

from jax_cudnn_ops.core.problem import Tensor
from jax_cudnn_ops.core.rewrite import Priority, Rewritten
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.convolution.cudnn_epilogue import cudnn_epilogue
from jax_cudnn_ops.ops.convolution.problem import FEW_CHANNELS, Convolution
from jax_cudnn_ops.ops.convolution.reference import transposed_filter
from jax_cudnn_ops.ops.convolution.unfused import (
    around,
    moments_in_one_read,
    with_epilogue,
    with_prologue,
)
from jax_cudnn_ops.pointwise.program import Extent, Pointwise

# A prologue with operands waits for their loads, so our own kernel may be faster without it.
_RIVALS = 1
# XLA's code for these takes about as long as moving the tensor once more. Beside sums it also
# stores their results, for a second pass.
_COSTLY_PRIMITIVES, _COSTLY_MOVES, _COSTLY_MOVES_WITH_SUMS = {"sin", "cos", "pow"}, 1, 4


def is_costly(program: Pointwise) -> bool:
    return any(step.primitive in _COSTLY_PRIMITIVES for step in program.flattened.steps)


def _traffic(program: Pointwise | None, tensor: Tensor, is_shared: bool = False) -> int:
    """Of a pass that runs it. Both gradients share the pass that makes their cotangent."""
    if program is None:
        return 0
    ports = (p for p in program.operands + program.extras if p.extent == Extent.FULL)
    moved = sum(tensor._replace(dtype=port.dtype).nbytes for port in ports)
    moved += tensor.nbytes * (1 + (program.outputs[0] != 0))
    if is_costly(program):
        moved += tensor.nbytes * (_COSTLY_MOVES_WITH_SUMS if program.sums else _COSTLY_MOVES)
    return moved // 2 if is_shared and program.is_derivative and program.outputs[0] != 0 else moved


def _rivals(prologue: Pointwise | None) -> int:
    return _RIVALS if prologue and prologue.operands else 0


def activated_first(problem: Convolution) -> Rewritten | None:
    """Leaves the prologue to XLA."""
    if not problem.prologue:
        return None
    return Rewritten(
        replace(problem, prologue=None),
        Priority.NORMAL,
        _traffic(problem.prologue, problem.operands[0], is_shared=True),
        functools.partial(with_prologue, problem),
        rivals_of_fusing=_rivals(problem.prologue),
    )


def unfused(problem: Convolution) -> Rewritten | None:
    """Leaves the other program and the moments to XLA."""
    if not problem.has_epilogue:
        return None
    traffic = _traffic(problem.output_prologue, problem.operands[1], is_shared=True)
    traffic += _traffic(problem.epilogue, problem.results[0])
    traffic += problem.results[0].nbytes * bool(problem.moments)
    # cuDNN's fast precompiled engines have this epilogue, for plain dense layers.
    known = cudnn_epilogue(problem) or {}
    fuses_well = (
        known.get("bias")
        and known.get("activation") in (None, "relu")
        and problem.suits_tensor_cores
        and (problem.groups, problem.span) == (1, problem.window)
    )
    return Rewritten(
        problem.without_epilogue,
        Priority.NORMAL if fuses_well else Priority.PREFERRED,
        traffic,
        functools.partial(with_epilogue, problem, moments=moments_in_one_read),
        rivals_of_fusing=_rivals(problem.output_prologue),
    )


def wholly_unfused(problem: Convolution) -> Rewritten | None:
    if not problem.is_fused:
        return None
    traffic = sum(step.traffic for step in (activated_first(problem), unfused(problem)) if step)
    return Rewritten(problem.bare, Priority.NORMAL, traffic, functools.partial(around, problem))


def as_forward(problem: Convolution) -> Rewritten | None:
    """An input gradient without stride is a forward convolution with the filter turned round."""
    if problem.kind != "input_gradient" or set(problem.stride) != {1}:
        return None
    forward = replace(
        problem,
        kind="forward",
        channels=problem.features,
        features=problem.channels,
        image=problem.output,
        output=problem.image,
        low=tuple(span - 1 - low for span, low in zip(problem.span, problem.low)),
    )

    def turned(
        run: Callable[..., Arrays], dy: jax.Array, w: jax.Array, *others: jax.Array
    ) -> Arrays:
        return run(dy, transposed_filter(w, problem.groups), *others)

    priority = Priority.PREFERRED if problem.groups > 1 else Priority.LAST_RESORT
    if problem.groups == 1 and problem.channels < FEW_CHANNELS <= problem.features:
        priority = Priority.NORMAL  # Its few channels can then be folded as outputs.
    return Rewritten(forward, priority, 2 * problem.filter_tensor.nbytes, turned)


def as_circular_forward(problem: Convolution) -> Rewritten | None:
    """The same holds with circular padding, where that keeps the image's size."""
    is_periodic = problem.padding_mode == "circular" and problem.image == problem.output
    step = as_forward(problem) if is_periodic else None
    return step and replace(step, priority=Priority.NORMAL)
