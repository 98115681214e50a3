"""Local response normalisation across channels."""

from jax_cudnn_ops.core.operation import Operation
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.ops.lrn import cudnn, reference
from jax_cudnn_ops.ops.lrn.problem import Lrn
from jax_cudnn_ops.ops.same_shape import FUSED_TANGENT, reference_from


def _left_to_xla(problem: Lrn, options: Options) -> str | None:
    if problem.kind == "tangent":
        return FUSED_TANGENT
    if problem.channels_last:
        return "XLA needs no change of layout for a channels-last LRN"
    return None


OPERATION = Operation(
    Lrn,
    reference_from(reference.formula),
    routes=(cudnn.ROUTE,),
    stages=cudnn.STAGES,
    left_to_xla=_left_to_xla,
)
