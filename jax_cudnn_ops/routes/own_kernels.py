"""What the routes to our own kernels share: vector widths and index types."""

import math

import jax.numpy as jnp

from jax_cudnn_ops.problem import Problem

_WIDEST_ACCESS = 16


def widest_lanes(contiguous: int, *dtypes: str) -> int:
    """How many of `contiguous` neighbouring elements one aligned access can move."""
    return math.gcd(contiguous, _WIDEST_ACCESS // max(jnp.dtype(d).itemsize for d in dtypes))


def index_type(problem: Problem) -> str:
    # Half the range is kept free for the overshoot of the last tile and of the grid's stride.
    return "int32" if all(tensor.size < 2**30 for tensor in problem.tensors) else "int64"
