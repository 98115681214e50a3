"""Takes a layer's arrays to its primitive: layout, dtype, sharding and the options in force."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_ops.core.options import Options, current_options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.core.sharding import is_scattered, keeping, with_auto_axes
from jax_cudnn_ops.core.staging import staged


def _in_layout(
    body: Callable[..., Any], problem: Problem, options: Options, *arrays: jax.Array
) -> Any:
    operands = [
        (jnp.moveaxis(array, -1, 1) if problem.channels_last and tensor.batched else array).astype(
            tensor.dtype
        )
        for array, tensor in zip(arrays, problem.operands)
    ]
    results = body(problem, options, *operands)
    if not problem.channels_last:
        return results
    return jax.tree.map(lambda result: jnp.moveaxis(result, 1, -1), results)


def dispatch(body: Callable[..., Any], problem: Problem, *arrays: jax.Array) -> Any:
    """Calls `body(problem, options, *operands)` on arrays that are in the caller's layout."""
    batch_axes = [0 if tensor.batched else None for tensor in problem.operands]
    scattered = is_scattered([jax.typeof(array) for array in arrays], batch_axes)
    problem = dataclasses.replace(problem, scattered=scattered)
    order = problem.axis_order(problem.operands[0])
    out_sharding = keeping([order.index(axis) for axis in problem.sharded_axes], *arrays)
    run = staged(_in_layout, body, problem, current_options())
    return with_auto_axes(run, out_sharding, *arrays)
