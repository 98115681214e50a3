"""Separable resampling. The gradient is a gather too, and so deterministic."""

from dataclasses import replace

from jax_cudnn_ops.core.operation import Operation
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.rewrite import Rewrite
from jax_cudnn_ops.ops.interpolation import partitioned, reference
from jax_cudnn_ops.ops.interpolation.problem import Interpolation
from jax_cudnn_ops.ops.interpolation.routes import kernel

_ENLARGING = Interpolation(
    kind="forward",
    dtype="bfloat16",
    batch=2,
    channels=16,
    channels_last=True,
    image=(5, 6),
    output=(10, 24),
    mode="linear",
    half_pixel=True,
    steps=(0.5, 0.25),
)
_SHRINKING = replace(
    _ENLARGING,
    dtype="float32",
    channels_last=False,
    image=(20, 36),
    output=(8, 12),
    mode="cubic",
    antialias=True,
    steps=(2.5, 3),
)


def _left_to_xla(problem: Interpolation, options: Options) -> str | None:
    is_gather = problem.position_type and (problem.mode, problem.kind) == ("nearest", "forward")
    return "XLA fuses a gather with what follows it" if is_gather else None


OPERATION = Operation(
    Interpolation,
    reference.run,
    routes=(kernel.ROUTE,),
    stages=((Rewrite(kernel.with_tables),),),
    left_to_xla=_left_to_xla,
    partitioned_reference=partitioned.run,
    consistent_operands=kernel.with_table_operands,
    examples=lambda: [
        replace(each, kind=kind)
        for each in (_ENLARGING, _SHRINKING)
        for kind in ("forward", "gradient")
    ],
)
