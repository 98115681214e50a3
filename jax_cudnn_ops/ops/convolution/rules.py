"""The three bilinear convolution primitives, and the two that fuse more."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_cudnn_ops.core.arrays import widened
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.recomputing import opaque, recomputed
from jax_cudnn_ops.ops.activation.reference import (
    activate,
    activation_derivative,
    derive,
    is_monotonic,
)
from jax_cudnn_ops.ops.convolution import direct, tensor_core
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.reference import activated_image, bias_gradient, with_epilogue
from jax_cudnn_ops.primitive import (
    Axes,
    bind,
    fold_into_batch,
    mapped_size,
    merged,
    new_primitive,
    split,
)

_IMAGE, _FILTER, _OUTPUT = range(3)
_KIND_COMPUTING = {roles[2]: kind for kind, roles in Convolution.ROLES.items()}


def convolve(problem: Convolution, options: Options, *operands: jax.Array) -> jax.Array:
    if problem.is_fused and problem.kind == "kernel_gradient":
        return bind(fused_gradient_p, problem, options, *operands)[0]
    primitive = fused_p if problem.is_fused else PRIMITIVES[problem.kind]
    return bind(primitive, problem, options, *operands)


def _transpose(
    operand: int, cotangent: Any, *operands: Any, problem: Convolution, options: Options
) -> jax.Array:
    """The sum of conv(image, filter) * output is linear in each of the three.

    Each kind is its gradient with respect to one of them. So a transpose is the kind that computes
    the operand's role, with the cotangent in the result's.
    """
    roles = problem.ROLES[problem.kind]
    known = dict(zip(roles, (*operands, cotangent)))
    kind = _KIND_COMPUTING[roles[operand]]
    arrays = (known[role].astype(problem.dtype) for role in problem.ROLES[kind][:2])
    transposed = replace(problem, kind=kind, result_dtype=problem.dtype)
    return convolve(transposed, options, *arrays)


def _batch(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    axes: Axes,
    problem: Convolution,
    options: Options,
) -> tuple[jax.Array, int]:
    """Folds the mapped axis into the axis that the mapped tensors, the result among them, share."""
    size = mapped_size(operands, axes)
    roles = problem.ROLES[problem.kind]
    unmapped = next((role for role, axis in zip(roles, axes) if axis is None), None)
    if unmapped == _FILTER:
        return fold_into_batch(primitive, operands, axes, problem, options)
    if size == 0:
        shape, dtype, _ = problem.results[0]
        return jnp.zeros_like(operands[0], dtype, shape=(0, *shape)), 0

    # Per role: the axis to fold into, and how many groups lie outside the mapped axis there.
    groups = problem.groups
    channels, features = size * problem.channels, size * problem.features
    if unmapped == _IMAGE:
        folded = replace(problem, features=features)
        places = {_FILTER: (0, groups), _OUTPUT: (1, groups)}
    elif unmapped == _OUTPUT:
        folded = replace(problem, channels=channels)
        places = {_IMAGE: (1, groups), _FILTER: (1, 1)}
    else:
        folded = replace(problem, channels=channels, features=features, groups=size * groups)
        places = {_IMAGE: (1, 1), _FILTER: (0, 1), _OUTPUT: (1, 1)}

    def fold(array: jax.Array, mapped_axis: int | None, role: int) -> jax.Array:
        if mapped_axis is None:
            return array
        axis, outside = places[role]
        array = batching.bdim_at_front(array, mapped_axis, size)
        array = split(array, axis + 1, outside, array.shape[axis + 1] // outside)
        return merged(merged(array, 0, axis + 1), axis, axis)

    result = convolve(folded, options, *map(fold, operands, axes, roles))
    axis, outside = places[roles[2]]
    result = split(result, axis, outside, size, problem.results[0].shape[axis] // outside)
    return merged(result, axis, axis + 1), axis


def _unfused(problem: Convolution, options: Options, *operands: jax.Array) -> Sequence[jax.Array]:
    image = activated_image(problem, operands[0])
    return with_epilogue(problem, convolve(problem.bare, options, image, operands[1]), *operands)


def _batch_fused(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    axes: Axes,
    problem: Convolution,
    options: Options,
) -> tuple[Any, Any]:
    is_forward = problem.kind == "forward"
    if is_forward and all(t.batched or axis is None for t, axis in zip(problem.operands, axes)):
        return fold_into_batch(primitive, operands, axes, problem, options)
    results = jax.vmap(functools.partial(_unfused, problem, options), tuple(axes))(*operands)
    return (results[0], 0) if is_forward else (results, [0] * len(results))


def _exists(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero)


def _bilinear_terms(
    problem: Convolution, options: Options, primals: Sequence[Any], tangents: Sequence[Any]
) -> list[jax.Array]:
    (x, other), (dx, dother), terms = primals[:2], tangents[:2], []
    if _exists(dx) and problem.input_activation:

        @recomputed  # Or the derivative would be stored, where x is kept anyway.
        def through_activation(x: jax.Array, dx: jax.Array) -> jax.Array:
            return derive(problem.input_activation, x, dx, slope=problem.input_slope).astype(
                x.dtype
            )

        dx = through_activation(x, dx)
    if _exists(dx):
        terms.append(convolve(problem.bare, options, dx, other))
    if _exists(dother):
        terms.append(convolve(problem.without_epilogue, options, x, dother))
    return terms


def _tangent_before_activation(
    problem: Convolution, options: Options, primals: Sequence[Any], tangents: Sequence[Any]
) -> jax.Array:
    dx, dw, *addends = tangents
    terms, gradient = [], replace(problem.bare, kind="kernel_gradient")
    has_both = problem.bias and _exists(dw) and _exists(addends[0])
    if has_both and (tensor_core.leads(gradient, options) or direct.leads(gradient, options)):
        # One term for both, which transposes into one kernel.
        biased = replace(problem.without_epilogue, bias=True)
        terms.append(convolve(biased, options, primals[0], dw, addends.pop(0)))
        dw = ad.Zero(jax.typeof(dw))
    terms += _bilinear_terms(problem, options, primals, (dx, dw))
    for addend in filter(_exists, addends):
        if addend.ndim == 1:
            # Broadcast in f32, so that the bias's gradient is summed in f32.
            spread = jax.lax.broadcast_in_dim(widened(addend), problem.output_tensor.shape, (1,))
            addend = spread.astype(problem.result_dtype)
            if addend.dtype != spread.dtype:  # Those sums must read the cotangent as it is stored.
                addend = opaque(addend)
        terms.append(addend)
    return functools.reduce(jnp.add, terms)


def _fused_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], problem: Convolution, options: Options
) -> tuple[jax.Array, jax.Array]:
    if problem.is_derivative:
        directions = [*map(ad.instantiate_zeros, tangents)]
        return jax.jvp(
            lambda *arrays: _unfused(problem, options, *arrays)[0], [*primals], directions
        )
    function, slope = problem.activation, problem.slope
    dz = _tangent_before_activation(problem, options, primals, tangents)
    if function is None or is_monotonic(function, slope):
        y = convolve(problem, options, *primals)
        return y, activation_derivative(function, y, dz, slope=slope) if function else dz
    if not problem.residual and direct.recomputes_freely(problem, options):
        derivative = replace(problem, residual=True, is_derivative=True)
        return convolve(problem, options, *primals), convolve(derivative, options, *primals, dz)

    @recomputed
    def through_activation(z: jax.Array, dz: jax.Array) -> jax.Array:
        return derive(function, opaque(widened(z)), dz, slope=slope).astype(z.dtype)

    z = convolve(replace(problem, activation=None, slope=0.0), options, *primals)
    return activate(function, widened(z), slope=slope).astype(z.dtype), through_activation(z, dz)


def _fused_transpose(
    cotangent: Any, x: Any, w: Any, *addends: Any, problem: Convolution, options: Options
) -> list[jax.Array | None]:
    """Without activations it is linear in its addends, and in its image or its filter."""
    wanted = [ad.is_undefined_primal(operand) for operand in (x, w, *addends)]
    if not _exists(cotangent):
        return [None] * len(wanted)
    if problem.is_derivative and not any(wanted[:-1]):
        return [
            *[None] * len(wanted[:-1]),
            convolve(problem, options, x, w, *addends[:-1], cotangent),
        ]
    if problem.activation or (problem.input_activation and wanted[0]):
        raise NotImplementedError(f"{problem} is not linear")
    if problem.bias and wanted[1] and wanted[2]:
        gradient = replace(problem, kind="kernel_gradient", residual=False)
        gradients = [None, *bind(fused_gradient_p, gradient, options, x, cotangent)]
    else:
        of_bare = functools.partial(_transpose, problem=problem.without_epilogue, options=options)
        gradients = [of_bare(n, cotangent, x, w) if wanted[n] else None for n in range(2)]
        gradients += [bias_gradient(cotangent)] if problem.bias else []
    gradients += [cotangent] * problem.residual
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted)]


def _fused_gradient_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], problem: Convolution, options: Options
) -> tuple[Sequence[jax.Array], list[Any]]:
    results, dy = bind(fused_gradient_p, problem, options, *primals), tangents[1]
    dw = functools.reduce(jnp.add, _bilinear_terms(problem, options, primals, tangents))
    if not problem.bias:
        return results, [dw]
    db = bias_gradient(dy) if _exists(dy) else ad.Zero(jax.typeof(results[1]).to_tangent_aval())
    return results, [dw, db]


def _fused_gradient_transpose(
    cotangents: Sequence[Any], x: Any, dy: Any, problem: Convolution, options: Options
) -> list[jax.Array | None]:
    dw, *db = map(ad.instantiate_zeros, cotangents)
    if ad.is_undefined_primal(x):
        if problem.input_activation:
            raise NotImplementedError(f"{problem} is not linear")
        return [_transpose(0, dw, x, dy, problem=problem.bare, options=options), None]
    return [None, convolve(replace(problem, kind="forward"), options, x, dw, *db)]


def _taylor_series(
    primals: Sequence[jax.Array], series: Sequence[Any], problem: Convolution, options: Options
) -> tuple[jax.Array, list[jax.Array]]:
    """jet's rule. The series of a bilinear function is the Cauchy product of its operands'."""
    first, second = ([primal, *terms] for primal, terms in zip(primals, series))
    value, *terms = (
        functools.reduce(
            jnp.add, (convolve(problem, options, first[i], second[n - i]) for i in range(n + 1))
        )
        for n in range(len(first))
    )
    return value, terms


PRIMITIVES = {kind: new_primitive(f"conv_{kind}", _batch) for kind in Convolution.ROLES}
for _primitive in PRIMITIVES.values():
    ad.defbilinear(_primitive, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
    jet.jet_rules[_primitive] = cast(Any, _taylor_series)

fused_p = new_primitive("conv_fused", _batch_fused)
ad.primitive_jvps[fused_p] = _fused_jvp
ad.primitive_transposes[fused_p] = _fused_transpose

fused_gradient_p = new_primitive("conv_fused_gradient", _batch_fused, multiple_results=True)
ad.primitive_jvps[fused_gradient_p] = _fused_gradient_jvp
ad.primitive_transposes[fused_gradient_p] = _fused_gradient_transpose
