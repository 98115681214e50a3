"""Convolution: forward, with an optional epilogue, and both gradients."""

from jax_cudnn_ops.core.operation import Operation
from jax_cudnn_ops.ops.convolution import banded, cudnn, direct, reference, rewrites
from jax_cudnn_ops.ops.convolution.problem import Convolution

OPERATION = Operation(
    Convolution,
    reference.run,
    routes=(cudnn.ROUTE, banded.ROUTE, direct.ROUTE),
    stages=rewrites.STAGES,
    cuda_reference=reference.run_on_cuda,
)
