"""Layers with the meaning, argument order, defaults and weight layouts of torch.nn.functional."""

from jax_cudnn_ops.nn.convolution import conv, conv_transpose
from jax_cudnn_ops.nn.interpolation import interpolate
from jax_cudnn_ops.nn.norm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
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
from jax_cudnn_ops.nn.sampling import grid_sample

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "grid_sample",
    "group_norm",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "local_response_norm",
    "log_softmax",
    "max_pool",
    "max_unpool",
    "relu",
    "rms_norm",
    "sigmoid",
    "softmax",
    "tanh",
]
