"""Pooling primitives.

An average is linear, and its own tangent. A maximum's derivatives are linear once the winners are
known, and the winners' taps are all that they keep.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.primitives.core import bind, new_primitive
from jax_cudnn_ops.problem import Pooling, Unpooling
from jax_cudnn_ops.routes.reference.pooling import gather


def pool(problem: Pooling, options: Options, x: jax.Array) -> jax.Array:
    return bind(max_pool_p if problem.mode == "max" else linear_pool_p, problem, options, x)


def pool_with_taps(problem: Pooling, options: Options, x: jax.Array) -> Sequence[jax.Array]:
    return bind(argmax_pool_p, replace(problem, kind="argmax"), options, x)


def unpool(problem: Unpooling, options: Options, positions: jax.Array, x: jax.Array) -> jax.Array:
    return bind(unpool_p, problem, options, positions, x)


def _argmax_jvp(primals: Any, tangents: Any, problem: Pooling, options: Options) -> Any:
    y, taps = pool_with_taps(problem, options, *primals)
    dy = bind(linear_pool_p, replace(problem, kind="tangent"), options, taps, *tangents)
    return (y, taps), (dy, ad.Zero(jax.typeof(taps).to_tangent_aval()))


def _max_jvp(primals: Any, tangents: Any, problem: Pooling, options: Options) -> Any:
    if options.route != "cudnn":
        (y, _), (dy, _) = _argmax_jvp(primals, tangents, problem, options)
        return y, dy
    y = pool(problem, options, *primals)
    by_value = replace(problem, kind="tangent", by_value=True)
    return y, bind(linear_pool_p, by_value, options, *primals, y, *tangents)


def _linear_in_last(primitive: Any) -> Any:
    """A JVP rule that treats the other operands, which name the winners, as constants."""

    def jvp(primals: Any, tangents: Any, problem: Any, options: Options) -> Any:
        y = bind(primitive, problem, options, *primals)
        if isinstance(tangents[-1], ad.Zero):
            return y, ad.Zero(jax.typeof(y).to_tangent_aval())
        return y, bind(primitive, problem, options, *primals[:-1], tangents[-1])

    return jvp


def _linear_transpose(cotangent: Any, *operands: Any, problem: Pooling, options: Options) -> Any:
    *winners, _ = operands
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    forward = "tangent" if problem.mode == "max" else "forward"
    transposed = replace(problem, kind=forward if problem.kind == "gradient" else "gradient")
    return [None] * len(winners) + [bind(linear_pool_p, transposed, options, *winners, cotangent)]


def _unpool_transpose(
    cotangent: Any, positions: jax.Array, x: Any, problem: Unpooling, **_: Any
) -> Any:
    if isinstance(cotangent, ad.Zero) or problem.is_empty:
        return None, None
    # As in PyTorch, values that share a position each get its whole cotangent.
    return None, gather(jnp.asarray(cotangent), positions)


max_pool_p = new_primitive("max_pool")
ad.primitive_jvps[max_pool_p] = _max_jvp

argmax_pool_p = new_primitive("argmax_pool", multiple_results=True)
ad.primitive_jvps[argmax_pool_p] = _argmax_jvp

linear_pool_p = new_primitive("linear_pool")
ad.primitive_jvps[linear_pool_p] = _linear_in_last(linear_pool_p)
ad.primitive_transposes[linear_pool_p] = _linear_transpose

unpool_p = new_primitive("max_unpool")
ad.primitive_jvps[unpool_p] = _linear_in_last(unpool_p)
ad.primitive_transposes[unpool_p] = _unpool_transpose
