import math

import jax
import jax.numpy as jnp

from jax_cudnn_ops.core.arrays import filled
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.pooling.reference import gather, scatter
from jax_cudnn_ops.ops.unpooling.problem import Unpooling


def run(problem: Unpooling, positions: jax.Array, x: jax.Array) -> Arrays:
    (result,) = problem.results
    if problem.is_empty:
        return [filled(result, 0, x)]
    # Of values that share a position the last wins, which a plain scatter leaves open.
    order = jnp.arange(math.prod(problem.output), dtype="int32").reshape(problem.output)
    nobody = filled(result._replace(dtype="int32"), -1, x)
    return [gather(x, scatter("max", nobody, positions, jnp.broadcast_to(order, x.shape)))]
