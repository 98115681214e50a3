"""What the routes to our convolution kernels share."""

import math
from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.kernels import index_type, window_constants
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.pointwise.encoding import encoded, fits_a_kernel
from jax_cudnn_ops.pointwise.probing import keeps_zero
from jax_cudnn_ops.pointwise.program import Extent, Pointwise

THREADS_A_BLOCK = extension.DEFAULT_THREADS
FEWEST_LEADING_BYTES = 2**22  # In a smaller layer, no kernel wins by enough to notice.
_FINISH_COLUMNS = 8
_LONGEST_CUDNN_SPAN = 32


def is_large_layer(problem: Convolution, options: Options) -> bool:
    """Whether a layer is large enough to matter, and its route is ours to choose."""
    is_open = not problem.is_symbolic and options.route == "auto"
    return is_open and problem.nbytes >= FEWEST_LEADING_BYTES


def takes_large_layer(
    refusal: Callable[[Convolution, Options], str | None], problem: Convolution, options: Options
) -> bool:
    """Whether a route takes such a layer as frameworks store it."""
    stored = replace(problem, features_last=problem.channels_last)
    return is_large_layer(problem, options) and refusal(stored, options) is None


def is_too_long_for_cudnn(problem: Convolution) -> bool:
    """Whether it is a dilated kernel gradient that cuDNN's one fast engine cannot reach."""
    axes = zip(problem.dilation, problem.span)
    is_long = any(dilation > 1 and span > _LONGEST_CUDNN_SPAN for dilation, span in axes)
    return is_long and problem.kind == "kernel_gradient"


def differs_by_neighbours(problem: Convolution) -> bool:
    """Whether it fuses a norm or a derivative. A model has many such, so each gets few tilings."""
    has_operands, later = problem.prologue and problem.prologue.operands, problem.later_program
    return bool(problem.moments or has_operands or (later and later.is_derivative))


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


def _programs(problem: Convolution) -> dict[str, Pointwise]:
    fields = ("prologue", "output_prologue", "epilogue")
    return {name.upper(): each for name in fields if (each := getattr(problem, name))}


def programs_fit(problem: Convolution, by_sample: bool = True) -> bool:
    """`by_sample` says whether the route's kernel gradient has sums for each sample."""
    if not by_sample and problem.kind == "kernel_gradient" and Extent.SAMPLE in problem.sums:
        return False
    has_both = problem.moments and problem.epilogue and problem.epilogue.sums
    return not has_both and all(map(fits_a_kernel, _programs(problem).values()))


def _program_constants(problem: Convolution) -> Attributes:
    """As fusion.cuh reads them."""
    flags = {
        "KEEPS_ZERO": int(bool(problem.prologue and keeps_zero(problem.prologue))),
        "MOMENTS": int(problem.moments or 0),
    }
    programs = {name: encoded(program) for name, program in _programs(problem).items()}
    return {**programs, **{name: value for name, value in flags.items() if value}}


def kernel_call(name: str, problem: Convolution, **constants: int) -> Call:
    """To the kernel of that name, or to its kernel gradient's."""
    kernel = f"{name}_gradient" if problem.kind == "kernel_gradient" else name
    shared = {**convolution_constants(problem), **_program_constants(problem)}
    return Call("kernel", {"kernel": kernel, **shared, **constants})


def split_sum(problem: Convolution, splits: int, workspace_limit: int) -> Attributes:
    """The settings that split a kernel gradient into up to `splits` partial sums."""
    partial_bytes = sum(tensor.size for tensor in problem.results) * max(
        jnp.dtype(problem.dtype).itemsize, 4
    )
    splits = max(min(splits, workspace_limit // partial_bytes), 1)
    columns = _FINISH_COLUMNS if splits > 32 else 32 if splits > 4 else THREADS_A_BLOCK
    return {"scalars": [splits, columns], "workspace": splits * partial_bytes}
