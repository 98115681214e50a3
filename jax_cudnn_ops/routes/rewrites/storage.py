"""Rewrites that change the type or the layout in which tensors are stored."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_ops.problem import Convolution, Problem, SameShape
from jax_cudnn_ops.routes.rewrites.rewritten import Arrays, Merit, Rewritten, copying_all
from jax_cudnn_ops.routes.tensor_cores import on_tensor_cores


def in_floats(problem: Problem) -> Rewritten | None:
    """Runs an int8 convolution in a float type that holds every partial sum exactly."""
    if not (isinstance(problem, Convolution) and problem.dtype == "int8"):
        return None
    first, second, result = (tensor.size for tensor in problem.tensors)
    # Each element of the result sums over at most the filter, less the axis that they share.
    terms = second // (problem.features if problem.kind == "forward" else problem.channels)
    # A product is at most 2^14. TF32 keeps 11 bits of an operand, and f32 counts up to 2^24.
    dtype = "float32" if terms <= 2**10 and problem.kind != "kernel_gradient" else "float64"

    def around(run: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        with jax.enable_x64(True):
            (sums,) = run(*(operand.astype(dtype) for operand in operands))
            # Through int64, so that sums beyond int32 wrap as lax's do.
            return [sums.astype("int64").astype(problem.result_dtype)]

    floating = replace(problem, dtype=dtype, result_dtype=dtype, precision="default")
    width = jnp.dtype(dtype).itemsize
    return Rewritten(
        floating, Merit.RIVAL, (first + second) * (1 + width) + result * (4 + width), around
    )


def in_float32(problem: Problem) -> Rewritten | None:
    """Runs a 16-bit problem in f32."""
    if problem.dtype not in ("float16", "bfloat16"):
        return None
    wide: dict[str, Any] = {"dtype": "float32"}
    if isinstance(problem, Convolution):
        wide["result_dtype"] = "float32"
    elif not isinstance(problem, SameShape):
        return None

    def around(run: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        (result,) = run(*(operand.astype("float32") for operand in operands))
        return [result.astype(problem.dtype)]

    return Rewritten(replace(problem, **wide), Merit.LAST_RESORT, copying_all(problem), around)


def other_layout(problem: Problem) -> Rewritten | None:
    """Has XLA transpose the tensors around the call."""
    merit = Merit.LAST_RESORT
    if isinstance(problem, Convolution):
        if problem.features_last:
            return None
        # Tensor cores want channels last, and so do the engines for depthwise planes. Those for
        # depthwise volumes want channels first.
        planes = problem.is_depthwise and problem.rank < 3 and problem.channels % 8 == 0
        volumes = problem.is_depthwise and problem.rank == 3
        misplaced = volumes if problem.channels_last else (planes or on_tensor_cores(problem))
        if misplaced:
            merit = Merit.PREFERRED
        elif not on_tensor_cores(problem):
            merit = Merit.RIVAL
    elif not (isinstance(problem, SameShape) and problem.channels_last):
        return None
    # A layer's three passes share their transposes, two in three of which are needed.
    traffic = sum(2 * t.nbytes for t in problem.tensors if t.shape[1:2] != (1,)) * 2 // 3
    return Rewritten(replace(problem, channels_last=not problem.channels_last), merit, traffic)


def features_last(problem: Problem) -> Rewritten | None:
    """Stores the filter as our channels-last kernels read it. Flax and Keras do so already."""
    if not (isinstance(problem, Convolution) and problem.channels_last):
        return None
    return Rewritten(replace(problem, features_last=True), Merit.RIVAL, 0)
