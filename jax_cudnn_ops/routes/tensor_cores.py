"""Which convolutions cuDNN runs on tensor cores, and which widths waste them."""

from jax_cudnn_ops.problem import Convolution

FEW_CHANNELS = 8  # Fewer than this are padded to it.
NARROW_CHANNELS = 32  # Up to this many fill only half of cuDNN's narrowest fast tile.


def on_tensor_cores(problem: Convolution) -> bool:
    narrow = problem.dtype in ("float16", "bfloat16", "int8") or problem.uses_tf32
    return narrow and not problem.is_depthwise
