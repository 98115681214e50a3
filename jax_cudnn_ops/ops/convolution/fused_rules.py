"""The primitive of a convolution with programs, and its derivatives.

A layer's tangent is one primitive, linear in all its tangents together. Its transpose then sees the
whole backward pass, and makes that two fused convolutions.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.convolution import rules
from jax_cudnn_ops.ops.convolution.backward import Kept, Layer, backward
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.primitive import Axes, bind, fold_into_batch, new_primitive
from jax_cudnn_ops.ops.tangent import jvp_of, linear_in_tangents, transpose_of
from jax_cudnn_ops.pointwise.derivative import pullback, what_to_save
from jax_cudnn_ops.pointwise.program import Extent, Pointwise, Port


def convolve(problem: Convolution, options: Options, *operands: jax.Array) -> Arrays:
    """Any convolution's results."""
    if not problem.is_fused:
        return [rules.convolve(problem, options, *operands)]
    return bind(fused_p, problem, options, *operands)


def _exists(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero)


def with_tangents(
    primals: Any,
    tangents: Any,
    problem: Convolution,
    options: Options,
    skip: Pointwise | None = None,
) -> Any:
    """The JVP rule. skip.py explains `skip`."""
    epilogue = problem.epilogue or Pointwise()
    if problem.kind == "kernel_gradient" or epilogue.extras:  # Second order.
        return jvp_of(functools.partial(rules.unfused, problem, options), primals, tangents)
    layer = Layer(problem, options, tuple(map(_exists, tangents)), convolve, skip)
    source, w, before, after = problem.split(primals)
    saved = what_to_save(epilogue, layer.moving_after, problem.result_dtype)
    if saved.is_needed and not saved.is_result:
        extras = (Port(Extent.FULL, problem.result_dtype),)
        storing = replace(epilogue, outputs=(*epilogue.outputs, saved.value), extras=extras)
        y, value, *moments = convolve(replace(problem, epilogue=storing), options, *primals)
    else:
        value, (y, *moments) = None, convolve(problem, options, *primals)
    read = pullback(epilogue, layer.moving_after, saved.value).read
    kept = Kept(
        source if problem.prologue or layer.moves_filter or (skip and skip.steps) else None,
        w if layer.moves_source else None,
        tuple(before),
        tuple(each if 2 + n in read else None for n, each in enumerate(after)),
        value,
        y if moments or saved.is_result else None,
        moments[0] if moments else None,
    )
    results = [y, *moments, *[source] * bool(skip)]
    return results, linear_in_tangents(backward, layer, kept, [*filter(_exists, tangents)], results)


def _transpose(cotangents: Any, *operands: Any, problem: Convolution, options: Options) -> Any:
    return transpose_of(functools.partial(rules.unfused, problem, options), cotangents, operands)


def _for_each_sample(
    problem: Convolution, options: Options, axes: Axes, *operands: jax.Array
) -> Arrays:
    """Gives each sample its own copy of the mapped operands, and its own sums."""
    places = iter(axes[2:])

    def by_sample(program: Pointwise | None) -> Pointwise | None:
        def widened(port: Port, must: bool = True) -> Port:
            return port._replace(extent=Extent.SAMPLE) if must and port.extent else port

        if program is None:
            return None
        ports = tuple(widened(port, next(places) is not None) for port in program.operands)
        return replace(program, operands=ports, extras=tuple(map(widened, program.extras)))

    apart = replace(
        problem,
        prologue=by_sample(problem.prologue),
        epilogue=by_sample(problem.epilogue),
        moments=problem.moments and Extent.SAMPLE,
    )
    given = (jnp.broadcast_to(a, tensor.shape) for a, tensor in zip(operands, apart.operands))
    results = list(zip(convolve(apart, options, *given), problem.results))
    wholes = iter(problem.combined([each for each, tensor in results if not tensor.batched]))
    return [each if tensor.batched else next(wholes) for each, tensor in results]


def _batch(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    axes: Axes,
    problem: Convolution,
    options: Options,
) -> Any:
    mapped = [tensor for tensor, axis in zip(problem.operands, axes) if axis is not None]
    if all(tensor.batched for tensor in (*mapped, *problem.results)):
        return fold_into_batch(primitive, operands, axes, problem, options)
    run = functools.partial(rules.unfused, problem, options)
    if problem.kind != "kernel_gradient" and axes[1] is None:
        run = functools.partial(_for_each_sample, problem, options, axes)
    results = jax.vmap(run, tuple(axes))(*operands)
    return results, [0] * len(results)


def _taylor_series(primals: Any, series: Any, problem: Convolution, options: Options) -> Any:
    unfused = functools.partial(rules.unfused, problem, options)
    return jet.jet(unfused, primals, series, factorial_scaled=False)


fused_p = new_primitive("conv_fused", _batch, multiple_results=True)
ad.primitive_jvps[fused_p] = with_tangents
ad.primitive_transposes[fused_p] = _transpose
jet.jet_rules[fused_p] = cast(Any, _taylor_series)
