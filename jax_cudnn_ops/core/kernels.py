"""What the routes to our own kernels share: vector widths, index types and constants."""

import math

import jax.numpy as jnp
import numpy as np

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem, Windowed, lift

_WIDEST_ACCESS = 16


def widest_lanes(contiguous: int, *dtypes: str) -> int:
    """How many of `contiguous` neighbouring elements one aligned access can move."""
    return math.gcd(contiguous, _WIDEST_ACCESS // max(jnp.dtype(d).itemsize for d in dtypes))


def bits_of(number: float) -> int:
    """A double as a kernel's constant."""
    return int(np.float64(number + 0.0).view("int64"))  # The sum turns -0 into 0.


def index_type(problem: Problem, reach: int = 0) -> str:
    # Half the range is kept free for the overshoot of the last tile and of the grid's stride.
    return "int32" if max(reach, *(tensor.size for tensor in problem.tensors)) < 2**30 else "int64"


def window_constants(problem: Windowed) -> Attributes:
    return {
        "IMAGE": lift(problem.image, 3, 1),
        "OUTPUT": lift(problem.output, 3, 1),
        "WINDOW": lift(problem.window, 3, 1),
        "STRIDE": lift(problem.stride, 3, 1),
        "DILATION": lift(problem.dilation, 3, 1),
        "LOW": lift(problem.low, 3, 0),
    }


def in_rounds(
    call: Call, items: int, options: Options, best_bytes: int = 2**63
) -> Attributes | None:
    """The settings for the fewest rounds that fit the workspace. rounds.h has the terms.

    It also keeps to `best_bytes` as far as it can.
    """

    def workspace(size: int) -> int:
        attributes = {**call.attributes, "scalars": [items, size]}
        return extension.describe_launch(attributes).workspace_bytes

    least = -(-items // extension.MOST_ROUNDS)
    if (needed := workspace(least)) > options.workspace_limit:
        return None
    room = min(max(best_bytes, needed), options.workspace_limit)
    size = min(least * (room // needed), items) if needed else items
    return {"scalars": [items, size], "workspace": workspace(size)}
