"""Replacements for lax's convolutions.

Each traces lax's own function, so arguments, checks, dtypes and errors are lax's by construction.
The one convolution in the trace is then run as a Problem.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jax_cudnn_ops.config import Options, current_options
from jax_cudnn_ops.primitives.convolution import convolve
from jax_cudnn_ops.primitives.sharding import is_scattered, with_auto_axes
from jax_cudnn_ops.problem import Convolution, Sizes
from jax_cudnn_ops.routes.reference.convolution import batch_groups_as_features, transposed_filter


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: jax.typing.DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, on the fastest route."""
    call = functools.partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=_static(padding),
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    return _rerouted(call, lhs, rhs)


def conv_transpose(
    lhs: jax.Array,
    rhs: jax.Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: jax.typing.DTypeLike | None = None,
    use_consistent_padding: bool = False,
) -> jax.Array:
    """`jax.lax.conv_transpose`, on the fastest route."""
    call = functools.partial(
        lax.conv_transpose,
        strides=strides,
        padding=_static(padding),
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        transpose_kernel=transpose_kernel,
        precision=precision,
        preferred_element_type=preferred_element_type,
        use_consistent_padding=use_consistent_padding,
    )
    return _rerouted(call, lhs, rhs)


def _static(padding: Any) -> Any:
    """Padding with its JAX arrays as lists: inside our trace, their elements would be tracers."""
    return jax.tree.map(
        lambda part: (
            part.tolist()
            if isinstance(part, jax.Array) and not isinstance(part, jax.core.Tracer)
            else part
        ),
        padding,
    )


def precision_name(precision: Any) -> str:
    """A convolution equation's precision, as the higher of its operands'."""
    if not isinstance(precision, tuple) or not all(isinstance(p, lax.Precision) for p in precision):
        return "default"  # lax's convolution ignores dot algorithms too.
    return max(precision, key=lambda level: level.value).name.lower()


def _rerouted(call: Callable[..., jax.Array], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    traced = jax.make_jaxpr(call)(lhs, rhs)
    values = dict(zip((*traced.jaxpr.constvars, *traced.jaxpr.invars), (*traced.consts, lhs, rhs)))
    *preparation, last = traced.jaxpr.eqns

    def operands(equation: Any) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in equation.invars]

    # These flip the kernel, or adjust sharding types.
    for equation in preparation:
        values[equation.outvars[0]] = equation.primitive.bind(
            *operands(equation), **equation.params
        )
    assert last.primitive is lax.conv_general_dilated_p, last

    result: Any = last.outvars[0].aval
    lhs, rhs = operands(last)
    recipe = _recipe(lhs, rhs, result, **last.params)
    run = functools.partial(_follow, recipe, current_options())
    return with_auto_axes(run, result.sharding, lhs, rhs)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """A lax convolution as a Problem, and what is left to do around it."""

    problem: Convolution
    numbers: lax.ConvDimensionNumbers
    batch_groups: int
    # A convolution with both kinds of stride is a transposed one, of which these steps are kept.
    kept_steps: Sizes
    dtype: str
    weak_type: bool


def _working_dtypes(given: Any, wanted: Any) -> tuple[str, str]:
    """The types in which a Problem takes its operands and gives its result."""
    if given == jnp.int8 and wanted in (jnp.int8, jnp.int16, jnp.int32):
        return "int8", "int32"  # Narrower sums wrap, so they are these, cut off.
    if jnp.issubdtype(wanted, jnp.floating) and given != wanted and wanted.itemsize < 4:
        return "float32", "float32"  # Neither 16-bit type holds the other's values.
    return wanted.name, wanted.name


def _sizes(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(v if jax.export.is_symbolic_dim(v) else operator.index(v) for v in values)


def _recipe(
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
) -> _Recipe:
    numbers = lax.ConvDimensionNumbers(*map(_sizes, dimension_numbers))
    (_, lhs_features, *lhs_sizes), (_, _, *window), (batch, out_features, *out_sizes) = (
        _sizes([array.shape[axis] for axis in spec])
        for array, spec in zip((lhs, rhs, result), numbers)
    )
    ones = (1,) * len(window)
    strides, lhs_dilation, dilation = (
        _sizes(steps) or ones for steps in (window_strides, lhs_dilation, rhs_dilation)
    )
    # lax finds these two only when it lowers.
    if any(stride < 1 for stride in strides):
        raise ValueError(f"window_strides must be positive, got {strides}")
    if not len(lhs_dilation) == len(dilation) == len(window):
        raise ValueError(
            f"lhs_dilation {lhs_dilation} and rhs_dilation {dilation} need one entry for each of "
            f"the {len(window)} spatial axes"
        )
    feature_groups, batch_groups = _sizes((feature_group_count, batch_group_count))
    low = _sizes([before for before, _ in padding])
    lhs_features *= batch_groups
    dtype, result_dtype = _working_dtypes(jax.typeof(lhs).dtype, result.dtype)
    problem = Convolution(
        kind="forward",
        dtype=dtype,
        result_dtype=result_dtype,
        precision=precision_name(precision),
        batch=batch,
        channels=lhs_features,
        features=out_features,
        groups=feature_groups * batch_groups,
        image=tuple(lhs_sizes),
        output=tuple(out_sizes),
        window=tuple(window),
        stride=strides,
        dilation=dilation,
        low=low,
        channels_last=numbers.lhs_spec[1] == lhs.ndim - 1 and lhs.ndim > 2,
        scattered=is_scattered(lhs, numbers.lhs_spec[0]) or is_scattered(rhs, None),
    )
    if lhs_dilation == ones:
        return _Recipe(problem, numbers, batch_groups, ones, result.dtype.name, result.weak_type)

    # lax ties its tensors by out * stride + tap * dilation - low = lhs * lhs_dilation. With the
    # taps reversed, that makes lhs the output, and out * stride the image, of a strided one.
    transposed = dataclasses.replace(
        problem,
        kind="input_gradient",
        channels=out_features,
        features=lhs_features,
        image=tuple(0 if n == 0 else (n - 1) * step + 1 for n, step in zip(out_sizes, strides)),
        output=problem.image,
        stride=lhs_dilation,
        low=tuple(span - 1 - before for span, before in zip(problem.span, low)),
    )
    return _Recipe(transposed, numbers, batch_groups, strides, result.dtype.name, result.weak_type)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _follow(recipe: _Recipe, options: Options, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    problem, (lhs_spec, rhs_spec, out_spec) = recipe.problem, recipe.numbers
    lhs = lax.convert_element_type(lhs, problem.dtype).transpose(lhs_spec)
    rhs = lax.convert_element_type(rhs, problem.dtype).transpose(rhs_spec)
    if recipe.batch_groups > 1:
        lhs = batch_groups_as_features(lhs, recipe.batch_groups)
    if problem.kind == "input_gradient":
        rhs = transposed_filter(rhs, problem.groups)
    result = convolve(problem, options, lhs, rhs)
    if any(step != 1 for step in recipe.kept_steps):
        result = lax.slice(result, (0,) * result.ndim, result.shape, (1, 1, *recipe.kept_steps))
    result = lax.convert_element_type(result, recipe.dtype).transpose(np.argsort(out_spec))
    if not recipe.weak_type:
        return result
    return lax.convert_element_type_p.bind(
        result, new_dtype=result.dtype, weak_type=True, sharding=None
    )
