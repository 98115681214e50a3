"""Sampling an image at the points of a grid, with the gradients of both."""

from jax_cudnn_ops.core.operation import Operation
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.grid_sample import reference
from jax_cudnn_ops.ops.grid_sample.problem import GridSample
from jax_cudnn_ops.ops.grid_sample.routes import kernel
from jax_cudnn_ops.ops.same_shape import FUSED_TANGENT


def _left_to_xla(problem: GridSample, options: Options) -> str | None:
    return FUSED_TANGENT if problem.kind == "tangent" else None


def _spread(problem: GridSample, operands: Arrays) -> Arrays:
    """Points on every side of the image, and at least one inside. No position is rounded."""
    first, grid, *last = operands
    return [first, (2 * grid - 0.5).at[:, :, *[0] * len(problem.image)].set(0.125), *last]


def _examples() -> list[GridSample]:
    return [
        GridSample(
            kind=kind,
            dtype=dtype,
            grid_dtype="float32",
            batch=2,
            channels=channels,
            channels_last=channels_last,
            image=image,
            output=image[::-1],
            mode="bilinear",
            padding_mode=padding_mode,
            align_corners=channels_last,
        )
        for dtype, channels, channels_last, image, padding_mode in (
            ("float32", 3, False, (9, 12), "zeros"),
            ("bfloat16", 16, True, (4, 5, 6), "reflection"),
        )
        for kind in ("forward", "image_gradient", "grid_gradient")
    ]


OPERATION = Operation(
    GridSample,
    reference.run,
    routes=(kernel.ROUTE,),
    left_to_xla=_left_to_xla,
    consistent_operands=_spread,
    examples=_examples,
)
