"""A forward pass that also gives back its source, for a skip connection.

Its input gradient then gets the skip's cotangent, and adds that in its epilogue. Only the
derivative differs from `convolve`'s, so every other transformation sees through it.
"""

import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
from jax.experimental import jet
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_cudnn_ops.core.jax_internals import check_for_nan
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.convolution.fused_rules import convolve, with_tangents
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.primitive import Axes, lower, varying_alike
from jax_cudnn_ops.ops.tangent import transpose_of
from jax_cudnn_ops.pointwise.program import Pointwise


def convolve_with_skip(
    problem: Convolution, options: Options, activation: Pointwise, *operands: jax.Array
) -> Arrays:
    """The problem's results, and then its source.

    The source is that activation of a last operand, which is never read. Its tangent stands in for
    the source's, so the input gradient also applies the slope, which must follow from the source.
    """

    def plain(*arrays: jax.Array) -> Arrays:
        return [*convolve(problem, options, *arrays[:-1]), arrays[0]]

    arrays = varying_alike(*operands)
    jaxpr = jax.make_jaxpr(plain)(*map(jax.typeof, arrays))
    return skip_p.bind(*arrays, jaxpr=jaxpr, layer=(problem, options, activation))


def _run(*operands: jax.Array, jaxpr: Any, layer: Any) -> Arrays:
    return jaxpr_as_fun(jaxpr)(*operands)


def _jvp(primals: Any, tangents: Any, jaxpr: Any, layer: Any) -> Any:
    problem, options, activation = layer
    if isinstance(tangents[-1], ad.Zero):
        results, directions = with_tangents(primals[:-1], tangents[:-1], problem, options)
        return [*results, primals[0]], [*directions, tangents[0]]
    moving = [tangents[-1], *tangents[1:-1]]
    return with_tangents(primals[:-1], moving, problem, options, activation)


def _transpose(cotangents: Any, *operands: Any, **params: Any) -> Any:
    return transpose_of(functools.partial(_run, **params), cotangents, operands)


def _batch(operands: Sequence[jax.Array], axes: Axes, **params: Any) -> Any:
    kept = [0] * (len(params["jaxpr"].out_avals) - 1) + [axes[0]]
    return jax.vmap(functools.partial(_run, **params), tuple(axes), kept)(*operands), kept


def _taylor_series(primals: Any, series: Any, **params: Any) -> Any:
    return jet.jet(functools.partial(_run, **params), primals, series, factorial_scaled=False)


def _lower(ctx: Any, *operands: Any, **params: Any) -> Any:
    return lower(ctx, functools.partial(_run, **params), *operands)


skip_p = Primitive("jco_conv_with_skip")
skip_p.multiple_results = True
skip_p.def_impl(_run)
skip_p.def_abstract_eval(lambda *_, jaxpr, layer: jaxpr.out_avals)
check_for_nan(skip_p, lambda params: "conv", lambda params: params["jaxpr"])
ad.primitive_jvps[skip_p] = _jvp
ad.primitive_transposes[skip_p] = _transpose
batching.primitive_batchers[skip_p] = _batch
jet.jet_rules[skip_p] = cast(Any, _taylor_series)
mlir.register_lowering(skip_p, _lower)
