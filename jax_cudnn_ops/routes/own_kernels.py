"""What the routes to our own kernels share: vector widths, index types and constants."""

import math

import jax.numpy as jnp

from jax_cudnn_ops.ffi import Attributes
from jax_cudnn_ops.problem import Convolution, Problem, Windowed
from jax_cudnn_ops.routes.route import lift

THREADS_A_BLOCK = 128  # As in prelude.cu.
# An H100's. Grids are sized for it on every GPU, so that sums have one order everywhere.
MULTIPROCESSORS = 132
_WIDEST_ACCESS = 16
_FINISH_COLUMNS = 8


def widest_lanes(contiguous: int, *dtypes: str) -> int:
    """How many of `contiguous` neighbouring elements one aligned access can move."""
    return math.gcd(contiguous, _WIDEST_ACCESS // max(jnp.dtype(d).itemsize for d in dtypes))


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


def convolution_constants(problem: Convolution) -> Attributes:
    # Offsets are also formed for positions in the padding, and tiles for every phase of a dilation.
    axes = zip(problem.image, problem.overhang, problem.low, problem.dilation)
    reach = math.prod(n + max(past, 0) + abs(low) + d - 1 for n, past, low, d in axes)
    addressed = problem.batch * max(problem.channels, problem.features) * reach
    return {
        "ELEMENT": problem.dtype,
        "INDEX": index_type(problem, addressed),
        "BACKWARD": int(problem.kind == "input_gradient"),
        "CHANNELS_LAST": int(problem.channels_last),
        "BATCH": problem.batch,
        "GROUPS": problem.groups,
        "CHANNELS": problem.channels // problem.groups,
        "FEATURES": problem.features // problem.groups,
        **window_constants(problem),
    }


def split_sum(problem: Convolution, blocks: int, splits: int, workspace_limit: int) -> Attributes:
    """Launches a kernel gradient as up to `splits` times `blocks`, and adds their partial sums."""
    size = problem.filter_tensor.size
    partial_bytes = size * max(jnp.dtype(problem.dtype).itemsize, 4)
    splits = max(min(splits, workspace_limit // partial_bytes), 1)
    columns = _FINISH_COLUMNS if splits > 32 else 32 if splits > 4 else THREADS_A_BLOCK
    return {
        "threads": blocks * splits * THREADS_A_BLOCK,
        "finish_threads": -(-size // columns) * THREADS_A_BLOCK,
        "scalars": [splits, columns],
        "workspace": splits * partial_bytes,
    }
