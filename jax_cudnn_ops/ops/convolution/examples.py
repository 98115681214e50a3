"""Small convolutions that between them reach every route and rewrite."""

from dataclasses import replace
from typing import Any

from jax_cudnn_ops.core.problem import Sizes
from jax_cudnn_ops.ops.convolution.problem import Convolution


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


_TRAINED = (
    _layer("float16", (64, 64, 1), (9, 12), 3),
    _layer("bfloat16", (3, 16, 1), (20, 24), 7, 2),
    _layer("bfloat16", (3, 16, 1), (16, 16), 4, 4),
    _layer("float32", (16, 8, 1), (6, 5, 8), 3),
    _layer("bfloat16", (32, 32, 4), (9, 10), 3),
    _layer("bfloat16", (4, 4, 4), (20, 21), 15),
    _layer("float64", (8, 8, 8), (40,), 3, low=(4,)),
)
EXAMPLES = (
    *(replace(layer, kind=kind) for layer in _TRAINED for kind in Convolution.ROLES),
    replace(_TRAINED[0], bias=True, residual=True, activation="relu"),
    replace(_TRAINED[3], bias=True, activation="gelu", padding_mode="reflect"),
    replace(_TRAINED[3], kind="input_gradient", padding_mode="circular"),
    replace(
        _TRAINED[3],
        kind="kernel_gradient",
        bias=True,
        padding_mode="replicate",
        input_activation="relu",
    ),
    replace(_TRAINED[4], residual=True, input_activation="elu"),
    replace(_TRAINED[4], kind="kernel_gradient", bias=True),
    replace(_TRAINED[6], bias=True, residual=True, activation="silu", is_derivative=True),
    _layer("float32", (64, 64, 1), (30,), 3, precision="highest", low=(2,), channels_last=False),
    _layer("int8", (32, 32, 1), (8, 8), 3, result_dtype="int32"),
)
