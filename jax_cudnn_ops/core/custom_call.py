"""Registers the extension's handlers, and emits the custom call that XLA can partition."""

import atexit
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.errors import CudnnError
from jax_cudnn_ops.core.problem import BATCH, Problem, Slicing, Tensor
from jax_cudnn_ops.core.shardy import sharding_rule

Attributes = Mapping[str, int | float | str | Sequence[int]]


class Call(NamedTuple):
    """What a handler needs to know, for one slice of the batch."""

    family: str
    attributes: Attributes


def complete_call(call: Call, problem: Problem, settings: Attributes) -> Call:
    """Adds a candidate's settings, and what every handler needs."""
    common: Attributes = {
        "problem": str(problem),
        "slice_bytes": [tensor.nbytes for tensor in problem.tensors],
    }
    return Call(call.family, {**common, **call.attributes, **settings})


def target_name(family: str) -> str:
    """Programs get stored, so a change to a family's attributes needs a new version."""
    return f"jax_cudnn_ops_{family}_v1"


def handler_accepts(call: Call) -> bool:
    """Whether a call's attributes agree with each other, and lie within its kernel's limits."""
    try:
        extension.buffers_of(*call)
    except CudnnError:
        return False
    return True


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export` serialise our custom calls."""
    targets = map(target_name, extension.handlers())
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]


def run(
    call: Call, problem: Problem, slicing: Slicing, *operands: jax.Array, in_place: bool = False
) -> list[jax.Array]:
    """Emits the custom call. Only for use while lowering.

    Every buffer is [slices, elements], so that XLA can partition the call along its first axis.
    A tensor without a batch is copied to each slice on the way in, and combined on the way out.
    With `in_place`, the result may share the last operand's buffer.
    """
    slices = slicing.slices

    def pack(array: jax.Array, tensor: Tensor) -> jax.Array:
        rows = array.transpose(problem.axis_order(tensor)).reshape(
            slices if tensor.batched else 1, -1
        )
        return jnp.broadcast_to(rows, (slices, rows.shape[1]))

    def unpack(rows: jax.Array, tensor: Tensor) -> jax.Array:
        axes = problem.axis_order(tensor)
        return rows.reshape([tensor.shape[axis] for axis in axes]).transpose(np.argsort(axes))

    workspace = call.attributes["workspace"]
    assert isinstance(workspace, int)
    buffers = [((slices, t.size // (slices if t.batched else 1)), t.dtype) for t in problem.results]
    if workspace:  # Otherwise a lone result is in no tuple, and XLA can overwrite it in place.
        # The pieces on one device run in turn, and share their rows of workspace.
        buffers.append(((slices, -(-workspace // slicing.pieces)), "uint8"))
    results = _custom_call_p.bind(
        *map(pack, operands, problem.operands),
        target=target_name(call.family),
        buffers=tuple(buffers),
        in_place=in_place,
        attributes=tuple(
            (name, tuple(value) if isinstance(value, list) else value)
            for name, value in call.attributes.items()
        ),
    )[: len(problem.results)]
    if slices > 1:
        wholes = iter(
            problem.combined([r for r, t in zip(results, problem.results) if not t.batched])
        )
        results = [r if t.batched else next(wholes) for r, t in zip(results, problem.results)]
    return list(map(unpack, results, problem.results))


def _abstract_eval(first: Any, *_: Any, buffers: Any, **__: Any) -> list[Any]:
    return [first.update(shape=shape, dtype=jnp.dtype(dtype)) for shape, dtype in buffers]


def _lowering(
    ctx: Any, *operands: Any, target: str, attributes: Any, in_place: bool, **_: Any
) -> Any:
    def typed(value: Any) -> Any:
        if isinstance(value, str):
            return value
        return np.float64(value) if isinstance(value, float) else np.array(value, np.int64)[()]

    shapes = [aval.shape for aval in (*ctx.avals_in, *ctx.avals_out)]
    partitioning = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"}),
        "sdy.sharding_rule": sharding_rule(shapes, [(BATCH, None)] * len(shapes), len(operands)),
    }
    aliases = {len(operands) - 1: 0} if in_place else {}
    rule = jax.ffi.ffi_lowering(
        target, operand_output_aliases=aliases, extra_attributes=partitioning
    )
    return rule(ctx, *operands, **{name: typed(value) for name, value in attributes if value != ()})


_custom_call_p = Primitive("jco_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_custom_call_p, _lowering)

jax.ffi.register_ffi_type("jax_cudnn_ops_call_state", extension.state_type(), platform="CUDA")
for _family, _stages in extension.handlers().items():
    jax.ffi.register_ffi_target(target_name(_family), _stages, platform="CUDA")
    jax.ffi.register_ffi_target_as_batch_partitionable(target_name(_family))
atexit.register(extension.stop_destroying_plans)
