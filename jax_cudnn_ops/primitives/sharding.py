"""Explicit sharding. The primitives only ever see Auto axes; this is the way in and out."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def is_scattered(array: Any, batch_axis: int | None) -> bool:
    """Whether the array's type shows it sharded along another axis than the batch."""
    spec = jax.typeof(array).sharding.spec
    return any(axes is not None for axis, axes in enumerate(spec.partitions) if axis != batch_axis)


def keeping(axes: Sequence[int], first: Any, *others: Any) -> NamedSharding:
    """The first array's sharding along `axes` only, on the mesh that any of the arrays is on."""
    shardings = [jax.typeof(array).sharding for array in (first, *others)]
    mesh = next((s.mesh for s in shardings if not s.mesh.empty), shardings[0].mesh)
    spec = (
        part if axis in axes else None for axis, part in enumerate(shardings[0].spec.partitions)
    )
    return NamedSharding(mesh, PartitionSpec(*spec))


def with_auto_axes(
    function: Callable[..., Any], out_sharding: NamedSharding, *operands: Any
) -> Any:
    mesh = out_sharding.mesh
    if not mesh.explicit_axes:
        return function(*operands)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_sharding)(
            *operands
        )
