"""The sampling primitive. Its first derivatives are kinds of its own, and XLA runs the others."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.ops.grid_sample import reference
from jax_cudnn_ops.ops.grid_sample.problem import GridSample
from jax_cudnn_ops.ops.primitive import bind, new_primitive
from jax_cudnn_ops.ops.tangent import jvp_of, transpose_of


def grid_sample(problem: GridSample, options: Options, *operands: jax.Array) -> jax.Array:
    return bind(grid_sample_p, problem, options, *operands)


def _jvp(primals: Any, tangents: Any, problem: GridSample, options: Options) -> Any:
    y = grid_sample(problem, options, *primals)
    if problem.kind != "forward":
        return y, jvp_of(functools.partial(reference.run, problem), primals, tangents)[1][0]
    (x, grid), (dx, dgrid), terms = primals, tangents, []
    if not isinstance(dx, ad.Zero):
        terms.append(grid_sample(problem, options, dx, grid))
    if problem.depends_on_grid and not isinstance(dgrid, ad.Zero):
        terms.append(grid_sample(replace(problem, kind="tangent"), options, x, grid, dgrid))
    if not terms:
        return y, ad.Zero(jax.typeof(y).to_tangent_aval())
    return y, functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, *operands: Any, problem: GridSample, options: Options) -> Any:
    (first, grid, *last), gradients = operands, list[Any]([None] * len(operands))
    if isinstance(cotangent, ad.Zero):
        return gradients
    if problem.kind == "forward":
        gradients[0] = grid_sample(
            replace(problem, kind="image_gradient"), options, cotangent, grid
        )
    elif problem.kind == "tangent" and ad.is_undefined_primal(*last):
        transposed = replace(problem, kind="grid_gradient")
        gradients[2] = grid_sample(transposed, options, first, grid, cotangent)
    else:
        return transpose_of(functools.partial(reference.run, problem), [cotangent], operands)
    return gradients


grid_sample_p = new_primitive("grid_sample")
ad.primitive_jvps[grid_sample_p] = _jvp
ad.primitive_transposes[grid_sample_p] = _transpose
