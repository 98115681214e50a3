"""Layers with the meaning, argument order, defaults and weight layouts of torch.nn.functional."""

from jax_cudnn_ops.nn.convolution import conv, conv_transpose
from jax_cudnn_ops.nn.pooling import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    max_pool,
    max_unpool,
)
from jax_cudnn_ops.nn.same_shape import (
    local_response_norm,
    log_softmax,
    relu,
    sigmoid,
    softmax,
    tanh,
)

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "conv",
    "conv_transpose",
    "local_response_norm",
    "log_softmax",
    "max_pool",
    "max_unpool",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]
