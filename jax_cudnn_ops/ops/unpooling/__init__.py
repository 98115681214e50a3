"""Max unpooling. It is a scatter, which XLA runs, so it has no route."""

from jax_cudnn_ops.core.operation import Operation
from jax_cudnn_ops.ops.unpooling import reference
from jax_cudnn_ops.ops.unpooling.problem import Unpooling

OPERATION = Operation(Unpooling, reference.run)
