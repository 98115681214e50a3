"""Takes a layer's arrays to its primitive: layout, dtype, sharding and the options in force."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_ops.core.options import Options, current_options
from jax_cudnn_ops.core.problem import CHANNELS, Problem, Tensor
from jax_cudnn_ops.core.staging import staged
from jax_cudnn_ops.sharding.meshes import keeping, with_auto_axes


def _in_layout(
    body: Callable[..., Any], problem: Problem, options: Options, *arrays: jax.Array
) -> Any:
    def described(array: jax.Array, tensor: Tensor) -> jax.Array:
        has_channels_last = tensor.batched and problem.axis_order(tensor)[-1] == CHANNELS
        return (jnp.moveaxis(array, -1, 1) if has_channels_last else array).astype(tensor.dtype)

    operands = map(described, arrays, problem.operands)
    results = body(problem, options, *operands)
    if not problem.channels_last:
        return results
    return jax.tree.map(lambda result: jnp.moveaxis(result, 1, -1), results)


def _sharded_axes(problem: Problem, x: jax.Array) -> list[int]:
    """The axes of x, in the caller's layout, whose sharding the results can keep."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return []
    given, made = problem.factors[0], problem.factors[len(problem.operands)]
    kept = []
    for place, axis in enumerate(problem.axis_order(problem.operands[0])):
        names = jax.tree.leaves(sharding.spec.partitions[place])
        shards = math.prod(sharding.mesh.shape[name] for name in names)
        if names and given[axis] == made[axis] and problem.results[0].shape[axis] % shards == 0:
            kept.append(place)
    return kept


def dispatch(body: Callable[..., Any], problem: Problem, *arrays: jax.Array) -> Any:
    """Calls `body(problem, options, *operands)` on arrays that are in the caller's layout."""
    out_sharding = keeping(_sharded_axes(problem, arrays[0]), *arrays)
    run = staged(_in_layout, body, problem, current_options())
    return with_auto_axes(run, out_sharding, *arrays)
