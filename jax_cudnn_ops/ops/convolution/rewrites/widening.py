"""Rewrites that widen a convolution's channels, because tensor cores waste narrow ones."""

import math
from dataclasses import replace

from jax_cudnn_ops.core.problem import FLOATS
from jax_cudnn_ops.core.rewrite import Priority, Rewritten
from jax_cudnn_ops.ops.convolution.problem import FEW_CHANNELS, NARROW_CHANNELS, Convolution
from jax_cudnn_ops.ops.convolution.rewrites.folding import folded


def _is_foldable(problem: Convolution) -> bool:
    return (
        problem.dtype in FLOATS
        and 1 <= problem.rank <= 3
        and problem.suits_tensor_cores
        and (problem.groups, problem.span) == (1, problem.window)
        and not (problem.is_fused or problem.padding_mode)
    )


def _along_rows(problem: Convolution, factor: int) -> tuple[int, ...]:
    return (1,) * (problem.rank - 1) + (factor,)


def _preferred_if(condition: bool, rewritten: Rewritten | None) -> Rewritten | None:
    return replace(rewritten, priority=Priority.PREFERRED) if condition and rewritten else rewritten


def _strides_folded(problem: Convolution, outputs: int) -> Rewritten | None:
    factors = (*problem.stride[:-1], problem.stride[-1] * outputs)
    return folded(problem, factors, _along_rows(problem, outputs))


def _outputs_to_align(problem: Convolution) -> int:
    """How many outputs' strides must be folded for the channels to need no padding."""
    return FEW_CHANNELS // math.gcd(FEW_CHANNELS, problem.channels * math.prod(problem.stride))


def _is_strided_stem(problem: Convolution) -> bool:
    return (
        _is_foldable(problem)
        and problem.channels < FEW_CHANNELS
        and math.prod(problem.stride) > 1
        and problem.window != problem.stride
        and all(k >= s for k, s in zip(problem.window, problem.stride))
    )


def as_matrix_product(problem: Convolution) -> Rewritten | None:
    """Patches that do not overlap become rows of a matrix, and the window becomes 1."""
    if not (_is_foldable(problem) and problem.window == problem.stride):
        return None
    if math.prod(problem.window) == 1 or any(a % s for a, s in zip(problem.low, problem.stride)):
        return None
    return _preferred_if(problem.channels < FEW_CHANNELS, _strides_folded(problem, 1))


def space_to_depth(problem: Convolution) -> Rewritten | None:
    """A strided layer with few channels becomes an unstrided one with more."""
    if not _is_strided_stem(problem):
        return None
    # Where outputs cannot be folded, the channels are padded.
    aligned = _strides_folded(problem, _outputs_to_align(problem))
    return _preferred_if(True, aligned or _strides_folded(problem, 1))


def wider_space_to_depth(problem: Convolution) -> Rewritten | None:
    if (
        not _is_strided_stem(problem)
        or problem.features * _outputs_to_align(problem) > 4 * NARROW_CHANNELS
    ):
        return None
    return _strides_folded(problem, 2 * _outputs_to_align(problem))


def _factor_for(width: int) -> int:
    return 2 if width > 16 else 4 if width > FEW_CHANNELS else 8


def folded_rows(problem: Convolution) -> Rewritten | None:
    """Reads neighbours in a row as one position's channels, which moves no channels-last data."""
    if not _is_foldable(problem):
        return None
    stride, narrow = problem.stride[-1], min(problem.channels, problem.features)
    if stride == problem.window[-1] > 1 and problem.channels * stride % FEW_CHANNELS == 0:
        factors = _along_rows(problem, stride), _along_rows(problem, 1)
        worthwhile = problem.rank > 1 and problem.channels <= 2 * NARROW_CHANNELS
        return folded(problem, *factors) if worthwhile else None
    if stride > 1 or narrow > NARROW_CHANNELS:
        return None
    factors = (_along_rows(problem, _factor_for(narrow)),) * 2
    both_narrow = (
        narrow < FEW_CHANNELS and max(problem.channels, problem.features) <= NARROW_CHANNELS
    )
    return _preferred_if(both_narrow, folded(problem, *factors))


def folded_outputs(problem: Convolution) -> Rewritten | None:
    """Computes neighbours in a row as one position's features, from a longer, strided window."""
    if not _is_foldable(problem) or problem.stride[-1] > 1:
        return None
    if problem.features > NARROW_CHANNELS or problem.channels < max(problem.features, FEW_CHANNELS):
        return None
    factor = 16 if problem.features <= 2 else _factor_for(problem.features)
    rewritten = folded(problem, _along_rows(problem, 1), _along_rows(problem, factor))
    return _preferred_if(
        problem.features < FEW_CHANNELS and problem.channels > NARROW_CHANNELS, rewritten
    )
