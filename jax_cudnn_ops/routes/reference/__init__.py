"""The reference route: every problem in plain JAX, for any platform."""

import jax

from jax_cudnn_ops.problem import Convolution, Pooling, Problem, SameShape, Unpooling
from jax_cudnn_ops.routes.reference import convolution, pooling, same_shape


def run(problem: Problem, *operands: jax.Array, cuda: bool = False) -> list[jax.Array]:
    match problem:
        case Convolution():
            return [convolution.run(problem, *operands, cuda=cuda)]
        case Pooling():
            return pooling.run(problem, *operands)
        case Unpooling():
            return [pooling.unpool(problem, *operands)]
        case SameShape():
            return [same_shape.run(problem, *operands)]
    raise NotImplementedError(f"no reference for {problem}")
