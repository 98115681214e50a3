"""The operations. Each folder holds one: its problem, rules, reference, routes and rewrites."""

from jax_cudnn_ops.core.operation import register
from jax_cudnn_ops.ops import activation, convolution, lrn, pooling, softmax, unpooling

register(
    activation.OPERATION,
    convolution.OPERATION,
    lrn.OPERATION,
    pooling.OPERATION,
    softmax.OPERATION,
    unpooling.OPERATION,
)
