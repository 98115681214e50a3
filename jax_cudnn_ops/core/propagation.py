"""Finds how XLA will shard each problem's tensors, which no type shows in Auto mode.

The program is lowered a second time, as a probe, with placeholders for our calls. Shardy, the pass
with which XLA propagates shardings, then runs on the probe.
"""

import collections
import contextvars
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_cudnn_ops.core import jax_internals
from jax_cudnn_ops.core.problem import Factor, Problem
from jax_cudnn_ops.core.sharding import sharding_rule

_PLACEHOLDER, _OBSERVER = "jco_placeholder", "jco_observer"


class MeshAxis(NamedTuple):
    name: str
    size: int
    # The names and sizes of its mesh's axes. None where `shard_map` could not name it.
    mesh: tuple[tuple[str, int], ...] | None


Sharding = tuple[tuple[MeshAxis, ...], ...]  # For each of an array's axes.
# Of one call: the shardings of its problem's tensors, and then of the arrays that those came from.
Shardings = tuple[Sharding, ...]
Propagated = Mapping[Hashable, Sequence[Shardings]]  # By `key_of` each problem.

# The problems of the probe that this thread is lowering, with their keys.
_probed: contextvars.ContextVar[list[tuple[Hashable, Problem]] | None]
_probed = contextvars.ContextVar("probed", default=None)


def is_probing() -> bool:
    return _probed.get() is not None


def key_of(problem: Problem, mesh: Any) -> Hashable:
    """JAX lowers equal equations once, so calls cannot be told apart by much more than this."""
    return problem.op, problem.tensors, frozenset(mesh.manual_axes)


def axes_in(shardings: Iterable[Sharding]) -> set[MeshAxis]:
    return {axis for sharding in shardings for axes in sharding for axis in axes}


def placeholder(
    problem: Problem, mesh: Any, *operands: jax.Array, sources: Sequence[jax.Array] = ()
) -> list[jax.Array]:
    """Stands for a call in the probe. `sources` were reshaped to make its operands."""
    probed = _probed.get()
    assert probed is not None
    probed.append((key_of(problem, mesh), problem))
    emit = functools.partial(_marker_p.bind, number=len(probed) - 1)
    wanted = tuple((tensor.shape, tensor.dtype) for tensor in problem.results)
    results = emit(*operands, target=_PLACEHOLDER, position=0, results=wanted)
    for position, array in enumerate((*operands, *results, *sources)):
        emit(array, target=_OBSERVER, position=position, results=((array.shape, array.dtype),))
    return results


def _lower_marker(
    ctx: Any, *operands: Any, target: str, number: int, position: int, **_: Any
) -> Any:
    labels = {"jco.number": mlir.ir_attribute(number), "jco.position": mlir.ir_attribute(position)}
    # The side effect keeps an observer, whose result nothing uses, and their order.
    rule = jax.ffi.ffi_lowering(
        target, has_side_effect=target == _OBSERVER, extra_attributes=labels
    )
    return rule(ctx, *operands)


_marker_p = Primitive("jco_marker")
_marker_p.multiple_results = True
_marker_p.def_abstract_eval(
    lambda first, *_, results, **__: [
        first.update(
            shape=shape, dtype=jnp.dtype(dtype), sharding=first.sharding.update(spec=jax.P())
        )
        for shape, dtype in results
    ]
)
mlir.register_lowering(_marker_p, _lower_marker)


def _markers(module: Any, target: str) -> list[tuple[Any, int, int]]:
    """Each operation with that target, with its number and position."""
    found = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == target:
            found.append(
                (op, op.attributes["jco.number"].value, op.attributes["jco.position"].value)
            )
        return mlir.ir.WalkResult.ADVANCE

    module.walk(visit)
    return found


def _set_rule(op: Any, factors: Sequence[Sequence[Factor]]) -> None:
    shapes = [value.type.shape for value in (*op.operands, *op.results)]
    op.attributes["sdy.sharding_rule"] = sharding_rule(shapes, factors, len(op.operands))


def _sharding_of(op: Any, module: Any) -> Sharding:
    """Of its one result."""
    if "sdy.sharding" not in op.attributes:
        return ((),) * op.result.type.rank
    sdy = jax_internals.shardy_dialect()
    (found,) = sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings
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


def _propagate(
    probe: Any, probed: Sequence[tuple[Hashable, Problem]], led_by_parameters: set[Hashable]
) -> Propagated:
    module = probe.operation.clone(ip=False)
    for op, number, _ in _markers(module, _PLACEHOLDER):
        key, problem = probed[number]
        factors = (
            each if tensor.batched or key in led_by_parameters else [None] * len(each)
            for tensor, each in zip(problem.tensors, problem.factors)
        )
        _set_rule(op, list(factors))
    for op, _, _ in _markers(module, _OBSERVER):
        _set_rule(op, [range(op.result.type.rank)] * 2)
    jax_internals.propagate_shardings(module)
    calls: dict[Hashable, list[Shardings]] = collections.defaultdict(list)
    for op, number, position in _markers(module, _OBSERVER):
        of_problem = calls[probed[number][0]]
        of_problem.append((of_problem.pop() if position else ()) + (_sharding_of(op, module),))
    return dict(calls)


def _axes_by_batch(problem: Problem, shardings: Shardings) -> tuple[set[MeshAxis], set[MeshAxis]]:
    """The mesh axes that shard its tensors without a batch, and those with one."""
    pairs = list(zip(problem.tensors, shardings))
    return axes_in(s for t, s in pairs if not t.batched), axes_in(s for t, s in pairs if t.batched)


def propagated(lower: Callable[[], Any]) -> Propagated | None:
    """The shardings in the module that `lower` makes, or a warning that they cannot be seen."""
    probed: list[tuple[Hashable, Problem]] = []
    token = _probed.set(probed)
    try:
        with jax_internals.lowering_for_shardy():
            probe = lower()
        with probe.context, mlir.ir.Location.unknown():
            # Under FSDP a filter is gathered, so its sharding must not spread to the results.
            calls = _propagate(probe, probed, set())
            axes = [
                (key, *_axes_by_batch(problem, shardings))
                for key, problem in dict(probed).items()
                for shardings in calls.get(key, ())
            ]
            if all(parameters <= data for _, parameters, data in axes):
                return calls
            gathered = {key for key, parameters, data in axes if parameters & data}
            return _propagate(probe, probed, set(calls) - gathered)
    except (
        AttributeError,
        ImportError,
        LookupError,
        TypeError,
        ValueError,
        mlir.ir.MLIRError,
    ) as error:
        warnings.warn(
            f"jax_cudnn_ops: XLA will run a program for several devices, because its shardings "
            f"cannot be seen on JAX {jax.__version__} ({error!r})",
            stacklevel=1,
        )
        return None
    finally:
        _probed.reset(token)
