"""Takes a layer's arrays to its primitive: layout, dtype, sharding and the options in force."""

import math
from collections.abc import Callable, Sequence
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


def _result_sharding(problem: Problem, arrays: Sequence[jax.Array]) -> jax.NamedSharding:
    """In the caller's layout. It follows the first operand, and then a second that has a batch."""
    unsharded = keeping([], *arrays)
    if not unsharded.mesh.explicit_axes:
        return unsharded
    result, made = problem.results[0], problem.factors[len(problem.operands)]
    parts: dict[int, Any] = {}
    for number, (array, tensor) in enumerate(zip(arrays[:2], problem.operands)):
        given, spec = problem.factors[number], jax.typeof(array).sharding.spec
        if number and not (tensor.batched and len(given) == len(made)):
            break
        for axis, part in zip(problem.axis_order(tensor), spec.partitions):
            names = jax.tree.leaves(part)
            shards = math.prod(unsharded.mesh.shape[name] for name in names)
            is_free = names and set(names).isdisjoint(jax.tree.leaves(parts))
            if is_free and given[axis] == made[axis] and result.shape[axis] % shards == 0:
                parts.setdefault(axis, part)
    return unsharded.update(spec=jax.P(*map(parts.get, problem.axis_order(result))))


def dispatch(body: Callable[..., Any], problem: Problem, *arrays: jax.Array) -> Any:
    """Calls `body(problem, options, *operands)` on arrays that are in the caller's layout."""
    run = staged(_in_layout, body, problem, current_options())
    return with_auto_axes(run, _result_sharding(problem, arrays), *arrays)
