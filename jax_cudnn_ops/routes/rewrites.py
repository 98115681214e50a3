"""Exact rewrites: each turns a problem into one that a route may run, or run faster."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_ops.problem import Convolution, Problem, SameShape
from jax_cudnn_ops.routes.reference.convolution import apply_epilogue, transposed_filter

Arrays = Sequence[jax.Array]
Margins = Sequence[tuple[int, int]]


class Merit(enum.IntEnum):
    PREFERRED = -1  # Usually faster, so the choice where nothing is timed.
    RIVAL = 0  # Worth timing.
    LAST_RESORT = 1  # Only for problems that nothing else runs.


@dataclasses.dataclass(frozen=True)
class Rewritten:
    problem: Problem
    merit: Merit
    # Bytes that the JAX operations around the new problem read and write.
    traffic: int
    # around(run, *operands), where `run` takes the new problem's operands and gives its results.
    around: Callable[..., Arrays] = lambda run, *operands: run(*operands)


def _widened(array: jax.Array, margins: Margins) -> jax.Array:
    """Adds zeros to the ends of the spatial axes; a negative margin cuts."""
    edges = [(0, 0, 0)] * 2 + [(low, high, 0) for low, high in margins]
    return lax.pad(array, jnp.zeros((), array.dtype), edges)


def _reframed(
    problem: Convolution, merit: Merit, image_margins: Margins, output_margins: Margins
) -> Rewritten:
    """The same convolution between an image and an output that have been widened or cut."""
    lows = zip(problem.low, image_margins, output_margins, problem.stride)
    reframed = replace(
        problem,
        image=tuple(size + sum(margin) for size, margin in zip(problem.image, image_margins)),
        output=tuple(size + sum(margin) for size, margin in zip(problem.output, output_margins)),
        low=tuple(low - image[0] + output[0] * stride for low, image, output, stride in lows),
    )
    by_place = (image_margins, [(0, 0)] * problem.rank, output_margins)
    first, second, result = (by_place[place] for place in problem.ROLES[problem.kind])

    def around(run: Callable[..., Arrays], a: jax.Array, b: jax.Array) -> Arrays:
        (value,) = run(_widened(a, first), _widened(b, second))
        return [_widened(value, [(-low, -high) for low, high in result])]

    changed = [(old, new) for old, new in zip(problem.tensors, reframed.tensors) if old != new]
    return Rewritten(reframed, merit, sum(old.nbytes + new.nbytes for old, new in changed), around)


def _on_tensor_cores(problem: Convolution) -> bool:
    narrow = problem.dtype in ("float16", "bfloat16", "int8") or problem.uses_tf32
    return narrow and not problem.is_depthwise


def unfused(problem: Problem) -> Rewritten | None:
    """Leaves the bias, residual and activation to XLA."""
    if not (isinstance(problem, Convolution) and problem.has_epilogue):
        return None

    def around(run: Callable[..., Arrays], x: jax.Array, w: jax.Array, *rest: jax.Array) -> Arrays:
        return [apply_epilogue(problem, *run(x, w), *rest)]

    traffic = (2 + problem.residual) * problem.output_tensor.nbytes
    # cuDNN's fast precompiled engines have this epilogue, for plain dense layers.
    fuses_well = (
        problem.bias
        and problem.activation in (None, "relu")
        and _on_tensor_cores(problem)
        and (problem.groups, problem.span) == (1, problem.window)
    )
    return Rewritten(problem.bare, Merit.RIVAL if fuses_well else Merit.PREFERRED, traffic, around)


def trimmed(problem: Problem) -> Rewritten | None:
    """Cuts off outputs that see only padding, and the image's ends that negative padding drops."""
    if not isinstance(problem, Convolution) or problem.has_epilogue:
        return None
    image_margins, output_margins = [], []
    for axis, live in enumerate(problem.live_outputs):
        stride, low = problem.stride[axis], problem.low[axis]
        unread_head = max(live.start * stride - low, 0)
        unread_tail = problem.image[axis] - (live[-1] * stride - low + problem.span[axis])
        image_margins.append((-unread_head, -unread_tail if unread_tail >= stride else 0))
        output_margins.append((-live.start, live.stop - problem.output[axis]))
    if not any(map(any, image_margins + output_margins)):
        return None
    return _reframed(problem, Merit.RIVAL, image_margins, output_margins)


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


def as_forward(problem: Problem) -> Rewritten | None:
    """An input gradient without stride is a forward convolution with the filter turned round."""
    if not (isinstance(problem, Convolution) and problem.kind == "input_gradient"):
        return None
    if set(problem.stride) != {1}:
        return None
    forward = replace(
        problem,
        kind="forward",
        channels=problem.features,
        features=problem.channels,
        image=problem.output,
        output=problem.image,
        low=tuple(span - 1 - low for span, low in zip(problem.span, problem.low)),
    )

    def around(run: Callable[..., Arrays], dy: jax.Array, w: jax.Array) -> Arrays:
        return run(dy, transposed_filter(w, problem.groups))

    merit = Merit.PREFERRED if problem.groups > 1 else Merit.LAST_RESORT
    return Rewritten(forward, merit, 2 * problem.filter_tensor.nbytes, around)


def evenly_padded(problem: Problem) -> Rewritten | None:
    """Writes out the padding that one end has more of: some engines take only even padding."""
    if not isinstance(problem, Convolution) or problem.has_epilogue or problem.low == problem.high:
        return None
    pads = list(zip(problem.low, problem.high))
    if min(map(min, pads)) < 0:
        return None
    margins = [(low - min(low, high), high - min(low, high)) for low, high in pads]
    merit = Merit.PREFERRED if problem.is_depthwise else Merit.RIVAL
    return _reframed(problem, merit, margins, [(0, 0)] * problem.rank)


def mirrored(problem: Problem) -> Rewritten | None:
    """Reverses the channels, which makes an even LRN window lean the way cuDNN's does."""
    if not (isinstance(problem, SameShape) and problem.function == "lrn" and problem.size % 2 == 0):
        return None

    def around(run: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        (result,) = run(*(jnp.flip(operand, 1) for operand in operands))
        return [jnp.flip(result, 1)]

    leaning = replace(problem, leans_forward=not problem.leans_forward)
    return Rewritten(leaning, Merit.LAST_RESORT, _copying_all(problem), around)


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

    return Rewritten(replace(problem, **wide), Merit.LAST_RESORT, _copying_all(problem), around)


def other_layout(problem: Problem) -> Rewritten | None:
    """Has XLA transpose the tensors around the call."""
    merit = Merit.LAST_RESORT
    if isinstance(problem, Convolution):
        # Tensor cores want channels last, and so do the engines for depthwise planes. Those for
        # depthwise volumes want channels first.
        planes = problem.is_depthwise and problem.rank < 3 and problem.channels % 8 == 0
        volumes = problem.is_depthwise and problem.rank == 3
        misplaced = volumes if problem.channels_last else (planes or _on_tensor_cores(problem))
        if misplaced:
            merit = Merit.PREFERRED
        elif not _on_tensor_cores(problem):
            merit = Merit.RIVAL
    elif not (isinstance(problem, SameShape) and problem.channels_last):
        return None
    # A layer's three passes share their transposes, two in three of which are needed.
    traffic = _copying_all(problem) * 2 // 3
    return Rewritten(replace(problem, channels_last=not problem.channels_last), merit, traffic)


def _copying_all(problem: Problem) -> int:
    return 2 * sum(tensor.nbytes for tensor in problem.tensors)


# A choice applies some of these, in this order.
REWRITES: dict[str, Callable[[Problem], Rewritten | None]] = {
    rewrite.__name__: rewrite
    for rewrite in (
        unfused,
        trimmed,
        as_forward,
        in_floats,
        in_float32,
        evenly_padded,
        mirrored,
        other_layout,
    )
}
