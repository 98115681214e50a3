"""The norms' primitives, and their derivatives.

A channel norm is `moments`, any small arithmetic, and `affine`. Our kernels make its sums, forward
and backward, and XLA the passes that are pointwise, which it fuses with their neighbours. The two
gradients of x nearly cancel, so they must meet in f32: both functions take `wide`, which is x as
the type of the sums. Only derivatives pass through it, and only x is read or kept.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_cudnn_ops.core.arrays import widened
from jax_cudnn_ops.core.operation import reference
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.recomputing import as_stored, prevent_cse, recomputed
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.norm.problem import ChannelNorm, Norm, RowNorm
from jax_cudnn_ops.ops.norm.reference import after_prologue, before_epilogue, derived, finished
from jax_cudnn_ops.ops.primitive import Axes, bind, fold_into_batch, new_primitive, varying_alike
from jax_cudnn_ops.pointwise.activations import after_addends
from jax_cudnn_ops.pointwise.derivative import tangent, what_to_save
from jax_cudnn_ops.pointwise.program import Extent, Port


def _plane_by_plane(problem: ChannelNorm, options: Options, *operands: jax.Array) -> Arrays:
    """Sums over a group, whose channels do not lie together in memory, from each channel's."""
    group = problem.length // math.prod(problem.plane)
    apart = replace(
        problem, outer=problem.outer * group, positions=problem.plane, plane=(), channels_last=True
    )
    given = (
        (array if array.size == tensor.size else array.repeat(group, 1)).reshape(tensor.shape)
        for array, tensor in zip(operands, apart.operands)
    )
    shape, sums = problem.sums.shape, bind(norm_p, apart, options, *given)
    parts = [jnp.moveaxis(each.reshape(*shape, group), -1, 0) for each in sums]
    return problem.combined(parts) if group > 1 else [each[0] for each in parts]


def _run(kind: str, problem: Norm, options: Options, *operands: jax.Array) -> Arrays:
    problem = replace(problem, kind=kind)
    if isinstance(problem, ChannelNorm) and problem.plane and kind != "tangent":
        return _plane_by_plane(problem, options, *operands)
    return bind(norm_p, problem, options, *operands)


def moments(
    problem: ChannelNorm,
    options: Options,
    x: jax.Array,
    wide: jax.Array,
    operands: Arrays = (),
    known: Arrays = (),
) -> Any:
    """Means and variances. `operands` are the prologue's. Those `known` only get a derivative."""
    bare = replace(problem, result_dtype=problem.dtype, epilogue=None)
    x, wide, *operands = varying_alike(x, wide, *operands)
    return _moments(bare, options, x, wide, operands, known)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _moments(
    problem: ChannelNorm,
    options: Options,
    x: jax.Array,
    wide: jax.Array,
    operands: Arrays,
    known: Arrays,
) -> Any:
    return tuple(known or _run("moments", problem, options, x, *operands))


@_moments.defjvp
def _moments_jvp(problem: ChannelNorm, options: Options, primals: Any, tangents: Any) -> Any:
    (x, _, operands, _), (_, dx, doperands, _) = primals, tangents

    @recomputed
    def linear(x: jax.Array, operands: Arrays, mean: jax.Array, *directions: jax.Array) -> Any:
        prologue = functools.partial(after_prologue, problem)
        values, dvalues = jax.jvp(prologue, (widened(x), *operands), directions)
        terms = dvalues, 2 * (values - prevent_cse(mean)) * dvalues
        return tuple(term.mean(problem.axes, keepdims=True) for term in terms)

    mean, variance = _moments(problem, options, *primals)
    return (mean, variance), linear(x, operands, mean, dx, *doperands)


def affine(
    problem: ChannelNorm, options: Options, *operands: jax.Array, factors: Sequence[jax.Array] = ()
) -> jax.Array:
    """epilogue((x - center) * scale + offset), of x, wide, those three and the epilogue's operands.

    The scale's `factors`, if it has any, are applied in turn, since their product may overflow.
    """
    x, wide, *rest = operands
    small = (jnp.broadcast_to(each, problem.sums.shape) for each in rest[:3])
    arrays = varying_alike(x, wide, *small, *rest[3:])
    return _affine(problem, options, [*factors] or [arrays[3]], *arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _affine(
    problem: ChannelNorm, options: Options, factors: Arrays, *operands: jax.Array
) -> jax.Array:
    x, _, center, _, offset, *others = operands
    z = math.prod(factors, start=widened(x) - center) + offset
    return finished(problem, z, *map(as_stored, others)).astype(problem.result_dtype)


@_affine.defjvp
def _affine_jvp(problem: ChannelNorm, options: Options, primals: Any, tangents: Any) -> Any:
    _, x, _, center, scale, offset, *others = primals
    _, _, dx, dcenter, dscale, doffset, *dothers = tangents
    y, epilogue = _affine(problem, options, *primals), problem.epilogue
    operands = x, center, scale, offset, dx, dscale, doffset - dcenter * scale
    if not (epilogue and others):
        return y, _run("tangent", problem, options, *operands)[0]
    # The operands' gradients have to be written anyway, so the sums read the norm's.
    (dz,) = _run("tangent", replace(problem, epilogue=None), options, *operands)
    saved = what_to_save(epilogue, (True,) * len(others), y.dtype.name)
    if saved.is_result or not saved.is_needed:
        return y, tangent(epilogue, saved.value, [as_stored(y), *others], [dz, *dothers])

    @recomputed
    def through_epilogue(directions: Arrays, others: Arrays, *rest: jax.Array) -> jax.Array:
        x, center, *affine = rest
        arrays = before_epilogue(x, prevent_cse(center), *affine), *map(widened, others)
        return tangent(epilogue, 0, arrays, [*map(widened, directions)]).astype(y.dtype)

    return y, through_epilogue([dz, *dothers], others, *operands[:4])


def row_norm(problem: RowNorm, options: Options, *operands: jax.Array) -> jax.Array:
    return _run("forward", problem, options, *operands)[0]


def _jvp(primals: Any, tangents: Any, problem: Norm, options: Options) -> Any:
    results = bind(norm_p, problem, options, *primals)
    tangents = list(map(ad.instantiate_zeros, tangents))
    if problem.kind == "forward":
        return results, _run("tangent", problem, options, *primals, *tangents)
    return results, jax.jvp(functools.partial(reference, problem), list(primals), tangents)[1]


def _transpose_of_reference(problem: Norm, cotangents: Any, operands: Sequence[Any]) -> Any:
    """In whichever operands the caller takes it to be linear, such as a weight."""
    unknown = {at: x for at, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def linear(given: dict[int, jax.Array]) -> Arrays:
        return reference(problem, *(given.get(at, x) for at, x in enumerate(operands)))

    zeros = {at: ad.zeros_like_aval(x.aval) for at, x in unknown.items()}
    (gradients,) = jax.vjp(linear, zeros)[1](cotangents)
    return [gradients.get(at) for at in range(len(operands))]


def _transpose(cotangents: Any, *operands: Any, problem: Norm, options: Options) -> Any:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    if problem.kind != "tangent":
        return _transpose_of_reference(problem, cotangents, operands)
    (dy,) = cotangents
    if isinstance(problem, RowNorm):
        known = list(operands[: len(problem.primals)])
        # A residual's gradient is the cotangent itself.
        passes_through = problem.epilogue == after_addends(
            None, Port(Extent.FULL, problem.result_dtype)
        )
        bare = replace(problem, epilogue=None) if passes_through else problem
        gradients = [*_run("gradient", bare, options, *known[: len(bare.primals)], dy)]
        gradients += [dy] * passes_through
    else:
        x, center, scale, offset = known = list(operands[:4])
        dz = derived(problem, before_epilogue(x, prevent_cse(center), scale, offset), as_stored(dy))
        gradients = [dz * scale, *_run("gradient", problem, options, *known, dy)]
    wanted = map(ad.is_undefined_primal, operands[len(known) :])
    return [None] * len(known) + [
        g if is_wanted else None for g, is_wanted in zip(gradients, wanted)
    ]


def _sample_by_sample(problem: ChannelNorm, options: Options, *operands: jax.Array) -> Arrays:
    """Sums over the batch, from each sample's."""
    apart = replace(problem, over_batch=False)
    repeated = (jnp.broadcast_to(a, tensor.shape) for a, tensor in zip(operands, apart.operands))
    return [each[None] for each in problem.combined(bind(norm_p, apart, options, *repeated))]


def _batch(
    primitive: Primitive, operands: Sequence[jax.Array], axes: Axes, problem: Norm, options: Options
) -> Any:
    mapped = [tensor for tensor, axis in zip(problem.operands, axes) if axis is not None]
    if all(tensor.batched for tensor in (*mapped, *problem.results)):
        return fold_into_batch(primitive, operands, axes, problem, options)
    unmapped = functools.partial(reference, problem)
    if isinstance(problem, ChannelNorm) and problem.kind != "tangent":
        unmapped = functools.partial(_sample_by_sample, problem, options)
    results = jax.vmap(unmapped, tuple(axes))(*operands)
    return results, [0] * len(results)


norm_p = new_primitive("norm", _batch, multiple_results=True)
ad.primitive_jvps[norm_p] = _jvp
ad.primitive_transposes[norm_p] = _transpose
