"""Any lax convolution as a Problem, and the operations around it.

lax ties three tensors: lhs[m, j], rhs[k, j] and result[m, k], at the positions where
    result * stride + rhs * rhs_dilation - lhs * lhs_dilation = low.
A Problem ties its own three by
    output * stride + filter * dilation - image = low.
So the filter may be any of lax's tensors, and the image another whose step is 1. The result's role
names the kind. Every choice is exact; a poor one costs only time.
"""

import dataclasses
import math
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_ops.core.problem import Sizes
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.reference import batch_groups_as_features
from jax_cudnn_ops.sharding.meshes import is_sharded_beyond_batch

_LHS, _RHS, _RESULT = range(3)
_AXES = ("mj", "kj", "mk")
_SIGNS = (-1, 1, 1)
_KINDS_BY_ROLE = ("input_gradient", "kernel_gradient", "forward")


class _Conversion(NamedTuple):
    """How one of lax's tensors becomes the image, the filter or the output."""

    role: int  # Its place in (image, filter, output).
    spec: Sizes
    swapped: bool  # Its first two axes change places.
    # Which of those, in lax's order, holds the groups before and after.
    group_axes: tuple[int, int]
    flipped: bool

    def _reordered(self, array: jax.Array) -> jax.Array:
        array = array.swapaxes(0, 1) if self.swapped else array
        return lax.rev(array, range(2, array.ndim)) if self.flipped else array

    def into_role(self, array: jax.Array, groups: int) -> jax.Array:
        return self._reordered(_regrouped(array.transpose(self.spec), groups, *self.group_axes))

    def out_of_role(self, array: jax.Array, groups: int, steps: Sizes) -> jax.Array:
        array = _regrouped(self._reordered(array), groups, *reversed(self.group_axes))
        if any(step != 1 for step in steps):
            array = lax.slice(array, (0,) * array.ndim, array.shape, (1, 1, *steps))
        return array.transpose(np.argsort(self.spec))


def _regrouped(array: jax.Array, groups: int, source: int, destination: int) -> jax.Array:
    """Moves the groups from the major end of one of the first two axes to that of the other."""
    if groups == 1 or source == destination:
        return array
    if source == 0:
        return batch_groups_as_features(array, groups)
    return batch_groups_as_features(array.swapaxes(0, 1), groups).swapaxes(0, 1)


@dataclasses.dataclass(frozen=True)
class Equation:
    """One of lax's convolutions: its Problem, and how its tensors become the Problem's."""

    problem: Convolution
    conversions: tuple[_Conversion, ...]  # Of lhs, rhs and the result.
    # A convolution with both kinds of stride is a transposed one, of which these steps are kept.
    kept_steps: Sizes
    dtype: str

    def with_problem(self, **changes: Any) -> "Equation":
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, **changes))

    @property
    def is_gradient(self) -> bool:
        """A guess. Filters are stored as OIHW, OHWI or HWIO, and input gradients swap I and O."""
        features, channels, *_ = self.conversions[_RHS].spec
        is_swapped = features > 0 and channels in (0, self.problem.rank + 1)
        return self.problem.kind == "kernel_gradient" or is_swapped

    @property
    def is_of_transposed_layer(self) -> bool:
        """Whether this is a pass of a transposed convolution, rather than of a strided one."""
        if self.problem.kind == "kernel_gradient":
            return any(conversion.flipped for conversion in self.conversions)
        is_strided = any(stride != 1 for stride in self.problem.stride)
        return is_strided and self.is_gradient == (self.problem.kind == "forward")

    def evaluate(self, convolve: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
        """The lax convolution's result, where `convolve` takes the Problem's operands."""
        problem = self.problem
        by_role = {
            conversion.role: conversion.into_role(
                lax.convert_element_type(operand, problem.dtype), problem.groups
            )
            for conversion, operand in zip(self.conversions, operands)
        }
        result = convolve(*(by_role[role] for role in problem.ROLES[problem.kind][:2]))
        result = self.conversions[_RESULT].out_of_role(result, problem.groups, self.kept_steps)
        return lax.convert_element_type(result, self.dtype)


def precision_name(precision: Any) -> str:
    """A convolution equation's precision, as the higher of its operands'."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # It turns TF32 off in NVIDIA's libraries.
        return "highest"
    if not isinstance(precision, tuple) or not all(isinstance(p, lax.Precision) for p in precision):
        return "default"  # lax's convolution ignores dot algorithms too.
    return max(precision, key=lambda level: level.value).name.lower()


def _working_dtypes(given: Any, wanted: Any) -> tuple[str, str]:
    """The types in which a Problem takes its operands and gives its result."""
    if given == jnp.int8 and wanted in (jnp.int8, jnp.int16, jnp.int32):
        return "int8", "int32"  # Narrower sums wrap, so they are these, cut off.
    if jnp.issubdtype(wanted, jnp.floating) and given != wanted and wanted.itemsize < 4:
        return "float32", "float32"  # Neither 16-bit type holds the other's values.
    return wanted.name, wanted.name


def _sizes(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(v if jax.export.is_symbolic_dim(v) else operator.index(v) for v in values)


def _assign_roles(
    specs: Sequence[Sizes], shapes: Sequence[Sizes], steps: Sequence[Sizes]
) -> tuple[int, int, int]:
    """Which of lax's tensors are the image, the filter and the output."""

    def others(tensor: int) -> list[int]:
        return [other for other in (_LHS, _RHS, _RESULT) if other != tensor]

    def unstrided(tensors: Sequence[int]) -> list[int]:
        return [tensor for tensor in tensors if all(step == 1 for step in steps[tensor])]

    def implausibility(filter_: int) -> tuple[bool, int]:
        # The other two share a batch axis, which usually lies first in memory. Size alone would
        # mistake small feature maps for filters.
        (batch,) = set("mjk") - set(_AXES[filter_])
        leads = all(specs[other][_AXES[other].index(batch)] == 0 for other in others(filter_))
        return not leads, math.prod(shapes[filter_][2:])

    filters = [_RHS]
    if all(isinstance(size, int) and size for shape in shapes for size in shape):
        filters += [tensor for tensor in (_RESULT, _LHS) if unstrided(others(tensor))]
    filter_ = min(filters, key=implausibility) if len(filters) > 1 else _RHS
    image = next(iter(unstrided(others(filter_))), _RESULT)
    return image, filter_, _LHS + _RHS + _RESULT - image - filter_


def read_convolution(
    lhs: Any,
    rhs: Any,
    result: Any,
    *,
    window_strides: Sizes,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sizes,
    rhs_dilation: Sizes,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    **unused: Any,
) -> Equation:
    """Takes an equation's abstract values and parameters."""
    avals, specs = (lhs, rhs, result), [_sizes(spec) for spec in dimension_numbers]
    shapes = [_sizes([aval.shape[axis] for axis in spec]) for aval, spec in zip(avals, specs)]
    ones = (1,) * (lhs.ndim - 2)
    steps = [_sizes(given) or ones for given in (lhs_dilation, rhs_dilation, window_strides)]
    # lax finds these two only when it lowers.
    if any(stride < 1 for stride in steps[_RESULT]):
        raise ValueError(f"window_strides must be positive, got {steps[_RESULT]}")
    if not len(steps[_LHS]) == len(steps[_RHS]) == len(ones):
        raise ValueError(
            f"lhs_dilation {steps[_LHS]} and rhs_dilation {steps[_RHS]} need one entry for each of "
            f"the {len(ones)} spatial axes"
        )
    roles = image, filter_, output = _assign_roles(specs, shapes, steps)
    extents, kept_steps = [shape[2:] for shape in shapes], ones
    if image == _RESULT:
        kept_steps = steps[image]
        spread = zip(extents[image], kept_steps)
        extents[image] = tuple(0 if n == 0 else (n - 1) * step + 1 for n, step in spread)

    # A tensor whose sign does not suit its role is read backwards. Only lax's rhs comes flipped
    # from a transposition, so of the image and the output it is the one to flip back.
    wanted = {image: -1, filter_: 1, output: 1}
    anchor = output if image == _RHS else image
    sign = wanted[anchor] * _SIGNS[anchor]
    flipped = [tensor for tensor in roles if sign * _SIGNS[tensor] != wanted[tensor]]
    low = tuple(
        sign * before + sum(wanted[t] * steps[t][axis] * (extents[t][axis] - 1) for t in flipped)
        for axis, before in enumerate(_sizes([before for before, _ in padding]))
    )

    (batch,) = set(_AXES[image]) & set(_AXES[output])
    channel, feature = (_AXES[tensor].replace(batch, "") for tensor in (image, output))
    axes_by_role = (batch + channel, feature + channel, batch + feature)
    feature_groups, batch_groups = _sizes((feature_group_count, batch_group_count))
    groups, grouped = feature_groups * batch_groups, ("j" if batch_groups == 1 else "m", "k", "k")
    conversions = tuple(
        _Conversion(
            role=(role := roles.index(tensor)),
            spec=specs[tensor],
            swapped=axes != axes_by_role[role],
            group_axes=(axes.index(grouped[tensor]), axes.index(feature if role else channel)),
            flipped=tensor in flipped,
        )
        for tensor, axes in enumerate(_AXES)
    )
    a_group = {"m": shapes[_RESULT][0], "j": shapes[_RHS][1], "k": shapes[_RHS][0] // groups}

    def axis_of(tensor: int, name: str) -> int | None:
        return specs[tensor][_AXES[tensor].index(name)] if name in _AXES[tensor] else None

    dtype, result_dtype = _working_dtypes(lhs.dtype, result.dtype)
    # The layout is read from an operand that has a batch.
    stored = _LHS if filter_ != _LHS else _RHS
    stored_channel = _AXES[stored].replace(batch, "")
    problem = Convolution(
        kind=_KINDS_BY_ROLE[roles.index(_RESULT)],
        dtype=dtype,
        result_dtype=result_dtype,
        precision=precision_name(precision),
        batch=a_group[batch],
        channels=groups * a_group[channel],
        features=groups * a_group[feature],
        groups=groups,
        image=extents[image],
        output=extents[output],
        window=extents[filter_],
        stride=steps[output],
        dilation=steps[filter_],
        low=low,
        channels_last=axis_of(stored, stored_channel) == lhs.ndim - 1 and lhs.ndim > 2,
        sharded_beyond_batch=is_sharded_beyond_batch(
            (lhs, rhs), [axis_of(_LHS, batch), axis_of(_RHS, batch)]
        ),
    )
    return Equation(problem, conversions, kept_steps, result.dtype.name)
