"""Primitives for activations, softmax and LRN: the function, and its linear derivatives."""

from dataclasses import replace
from typing import Any

import jax
from jax.interpreters import ad

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.primitives.core import bind, new_primitive
from jax_cudnn_ops.problem import ACTIVATIONS, SameShape
from jax_cudnn_ops.routes import reference

# With a symmetric Jacobian, the gradient's routes serve forward mode too.
_SYMMETRIC = (*ACTIVATIONS, "softmax")


def apply(problem: SameShape, options: Options, x: jax.Array) -> jax.Array:
    return bind(function_p, problem, options, x)


def _derivative(kind: str, problem: SameShape, options: Options, *operands: jax.Array) -> jax.Array:
    kind = "gradient" if problem.function in _SYMMETRIC else kind
    return bind(derivative_p, replace(problem, kind=kind), options, *operands)


def _function_jvp(primals: Any, tangents: Any, problem: SameShape, options: Options) -> Any:
    y = apply(problem, options, *primals)
    kept = (*primals, y) if problem.function == "lrn" else (y,)
    return y, _derivative("tangent", problem, options, *kept, *tangents)


def _derivative_jvp(primals: Any, tangents: Any, problem: SameShape, options: Options) -> Any:
    *kept, direction = primals
    result = bind(derivative_p, problem, options, *primals)
    terms = []
    if not isinstance(tangents[-1], ad.Zero):
        terms.append(bind(derivative_p, problem, options, *kept, tangents[-1]))
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents[:-1]):
        # The second-order term, from the formula.
        moved = [ad.instantiate_zeros(tangent) for tangent in tangents[:-1]]
        terms.append(jax.jvp(lambda *at: reference.run(problem, *at, direction)[0], kept, moved)[1])
    return result, sum(terms[1:], terms[0])


def _derivative_transpose(
    cotangent: Any, *operands: Any, problem: SameShape, options: Options
) -> Any:
    *kept, _ = operands
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    kind = "tangent" if problem.kind == "gradient" else "gradient"
    return [None] * len(kept) + [_derivative(kind, problem, options, *kept, cotangent)]


function_p = new_primitive("function")
ad.primitive_jvps[function_p] = _function_jvp

derivative_p = new_primitive("derivative")
ad.primitive_jvps[derivative_p] = _derivative_jvp
ad.primitive_transposes[derivative_p] = _derivative_transpose
