"""What the routes to our own kernels share: vector widths, index types and constants."""

import math
from collections.abc import Iterator
from typing import cast

import jax.numpy as jnp
import numpy as np

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.gpu import Gpu, hardware_of
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem, Windowed, lift

_WIDEST_ACCESS = 16
_MOST_ROUNDS = 1024
_SHARE_OF_L2 = 0.4  # That a workspace can keep while the tensors stream past it.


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
    call: Call, settings: Attributes, items: int, options: Options, gpu: Gpu | None
) -> Iterator[Attributes]:
    """The settings, with rounds as rounds.h has them: the fewest, and such as fit the L2 cache."""

    def with_rounds_of(size: int) -> Attributes:
        scalars = {"scalars": [items, size]}
        launch = extension.describe_launch({**call.attributes, **scalars})
        return {**settings, **scalars, "workspace": launch.workspace_bytes}

    least = -(-items // _MOST_ROUNDS)
    needed = cast(int, with_rounds_of(least)["workspace"])
    if needed > options.workspace_limit:
        return
    cached = min(int(_SHARE_OF_L2 * hardware_of(gpu).l2_bytes), options.workspace_limit)
    limits = options.workspace_limit, cached
    most = (least * max(limit // needed, 1) if needed else items for limit in limits)
    # Rounds of equal size leave no short one at the end.
    yield from map(with_rounds_of, dict.fromkeys(-(-items // -(-items // n)) for n in most))
