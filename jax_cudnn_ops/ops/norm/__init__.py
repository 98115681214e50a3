"""Batch, group and instance norms, which sum by channel; layer and RMS norms, which sum by row."""

from jax_cudnn_ops.core.operation import Operation
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.ops.norm import kernels, reference
from jax_cudnn_ops.ops.norm.problem import ChannelNorm, Norm, RowNorm
from jax_cudnn_ops.ops.same_shape import FUSED_TANGENT

# With fewer, the sums of a channel norm are about as large as its input.
FEWEST_SUMMED = 4


def left_to_xla(problem: Norm, options: Options) -> str | None:
    if problem.kind == "tangent":
        return FUSED_TANGENT
    if problem.count < FEWEST_SUMMED:
        return "XLA fuses so short a sum"
    if isinstance(problem, RowNorm) and kernels.is_long(problem):
        return "XLA runs a row that outgrows a block's registers"
    return None


BY_CHANNEL = Operation(
    ChannelNorm,
    reference.by_channel,
    routes=(kernels.BY_CHANNEL,),
    left_to_xla=left_to_xla,
    examples=[
        ChannelNorm(
            kind=kind,
            dtype=dtype,
            result_dtype=dtype,
            batch=2,
            outer=outer,
            positions=(40, 50),
            inner=inner,
            over_batch=outer > 1,
            activation="silu" if kind == "gradient" else None,
        )
        for dtype, outer, inner in (("bfloat16", 1, 24), ("float32", 5, 1))
        for kind in ("moments", "gradient")
    ],
)
BY_ROW = Operation(
    RowNorm,
    reference.by_row,
    routes=(kernels.BY_ROW,),
    left_to_xla=left_to_xla,
    examples=[
        RowNorm(
            kind=kind,
            dtype=dtype,
            result_dtype=dtype,
            batch=2,
            positions=(21,),
            row=(length,),
            centered=centered,
            eps=1e-5,
            activation="gelu",
        )
        for dtype, length, centered in (("bfloat16", 96, True), ("float32", 1000, False))
        for kind in ("forward", "gradient")
    ],
)
