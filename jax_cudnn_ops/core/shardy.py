"""Writes Shardy's rules, and reads its shardings. It is how XLA propagates shardings."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.interpreters import mlir

from jax_cudnn_ops.core import jax_internals

CONSTRAINT = "sdy.sharding_constraint"


class MeshAxis(NamedTuple):
    name: str
    size: int
    # The names and sizes of its mesh's axes. None where `shard_map` could not name it.
    mesh: tuple[tuple[str, int], ...] | None


Sharding = tuple[tuple[MeshAxis, ...], ...]  # For each of an array's axes.


def axes_in(shardings: Iterable[Sharding]) -> set[MeshAxis]:
    return {axis for sharding in shardings for axes in sharding for axis in axes}


def sharding_rule(
    shapes: Sequence[Sequence[int]], factors: Sequence[Sequence[Hashable]], operands: int
) -> Any:
    """Shardy's way to say that axes with the same factor, unless None, are sharded alike."""
    # Shardy's factors are called i to z, and then z_1, z_2 and so on.
    unused = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{n}" for n in itertools.count(1)))
    names: dict[Hashable, str] = {}
    sizes: dict[str, int] = {}

    def name_of(factor: Hashable, size: int) -> str:
        name = names.get(factor) or next(unused)
        if factor is not None:
            names[factor] = name
        # JAX 0.10 parses sizes as int32. A whole axis is one factor, so its size hardly matters.
        sizes.setdefault(name, min(size, 2**31 - 1))
        return name

    tensors = [f"[{', '.join(map(name_of, *pair))}]" for pair in zip(factors, shapes)]
    taken, given = ", ".join(tensors[:operands]), ", ".join(tensors[operands:])
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return mlir.ir.Attribute.parse(
        f"#sdy.op_sharding_rule<({taken})->({given}) {{{listed}}}, custom>"
    )


def operations(module: Any, name: str) -> list[Any]:
    """Those with this name, in the program's order."""
    found = []

    def visit(op: Any) -> Any:
        if op.name == name:
            found.append(op)
        return mlir.ir.WalkResult.ADVANCE

    module.walk(visit)
    return found


def sharding_of(op: Any, module: Any) -> Sharding:
    """Of an operation's one result."""
    sdy = jax_internals.shardy_dialect()
    if op.name == CONSTRAINT:
        found = op.attributes["sharding"]
    elif "sdy.sharding" in op.attributes:
        (found,) = sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings
    else:
        return ((),) * op.result.type.rank
    sharding = sdy.TensorShardingAttr(found)
    mesh = sharding.mesh_or_ref
    if isinstance(mesh, mlir.ir.FlatSymbolRefAttr):
        mesh = mlir.ir.SymbolTable(module)[mesh.value].attributes["mesh"]
    mesh = sdy.MeshAttr(mesh)
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, mesh.axes)}

    def read(axis: Any) -> MeshAxis:
        if axis.sub_axis_info is not None:
            return MeshAxis(str(axis), sdy.SubAxisInfoAttr(axis.sub_axis_info).size, None)
        is_reordered = bool(mesh.device_ids)
        return MeshAxis(axis.name, sizes[axis.name], None if is_reordered else (*sizes.items(),))

    return tuple(
        tuple(axis for axis in map(read, map(sdy.AxisRefAttr, each.axes)) if axis.size > 1)
        for each in map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    )
