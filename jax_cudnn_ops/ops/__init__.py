"""The operations. Each folder holds one: its problem, rules, reference, routes and rewrites."""

from jax_cudnn_ops.core.operation import register
from jax_cudnn_ops.ops import (
    activation,
    convolution,
    grid_sample,
    interpolation,
    lrn,
    norm,
    pooling,
    softmax,
    unpooling,
)

register(
    activation.OPERATION,
    convolution.OPERATION,
    grid_sample.OPERATION,
    interpolation.OPERATION,
    lrn.OPERATION,
    norm.BY_CHANNEL,
    norm.BY_ROW,
    pooling.OPERATION,
    softmax.OPERATION,
    unpooling.OPERATION,
)
