"""Small convolutions that between them reach every route and rewrite."""

from dataclasses import replace
from typing import Any

from jax_cudnn_ops.core.problem import Sizes
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.pointwise.activations import after_addends, named
from jax_cudnn_ops.pointwise.program import Extent, Pointwise, Port


def _layer(
    dtype: str, widths: Sizes, image: Sizes, window: int, stride: int = 1, **more: Any
) -> Convolution:
    """Channels-last, and padded to keep its size. `widths` are channels, features and groups."""
    rank, (channels, features, groups) = len(image), widths
    problem = Convolution(
        kind="forward",
        dtype=dtype,
        result_dtype=dtype,
        channels_last=True,
        batch=2,
        channels=channels,
        features=features,
        groups=groups,
        image=image,
        output=tuple(n // stride for n in image),
        window=(window,) * rank,
        stride=(stride,) * rank,
        dilation=(1,) * rank,
        low=((window - stride) // 2,) * rank,
    )
    return replace(problem, **more)


def _epilogue(dtype: str, name: str | None, *addends: Extent) -> Pointwise | None:
    return after_addends(named(name) if name else None, *(Port(each, dtype) for each in addends))


_SUMMING = Pointwise(outputs=(0, 0), extras=(Port(Extent.CHANNEL, "float32"),), is_derivative=True)
_TRAINED = (
    _layer("float16", (64, 64, 1), (9, 12), 3),
    _layer("bfloat16", (3, 16, 1), (20, 24), 7, 2),
    _layer("bfloat16", (3, 16, 1), (16, 16), 4, 4),
    _layer("float32", (16, 8, 1), (6, 5, 8), 3),
    _layer("bfloat16", (32, 32, 4), (9, 10), 3),
    _layer("bfloat16", (4, 4, 4), (20, 21), 15),
    _layer("float64", (8, 8, 8), (40,), 3, low=(4,)),
    _layer("float32", (64, 32, 1), (5, 6), 2, low=(1, 0)),
)


def examples() -> tuple[Convolution, ...]:
    return (
        *(replace(layer, kind=kind) for layer in _TRAINED for kind in Convolution.ROLES),
        replace(_TRAINED[0], epilogue=_epilogue("float16", "relu", Extent.CHANNEL, Extent.FULL)),
        replace(
            _TRAINED[3],
            epilogue=_epilogue("float32", "gelu", Extent.CHANNEL),
            padding_mode="reflect",
        ),
        replace(_TRAINED[3], kind="input_gradient", padding_mode="circular"),
        replace(
            _TRAINED[3],
            kind="kernel_gradient",
            prologue=named("relu"),
            output_prologue=_SUMMING,
            padding_mode="replicate",
        ),
        replace(
            _TRAINED[4], prologue=named("elu"), epilogue=_epilogue("bfloat16", None, Extent.FULL)
        ),
        replace(_TRAINED[4], kind="kernel_gradient", output_prologue=_SUMMING),
        replace(
            _TRAINED[6],
            prologue=_epilogue("float64", "silu", Extent.SAMPLE),
            moments=Extent.CHANNEL,
        ),
        _layer(
            "float32", (64, 64, 1), (30,), 3, precision="highest", low=(2,), channels_last=False
        ),
        _layer("int8", (32, 32, 1), (8, 8), 3, result_dtype="int32"),
    )
