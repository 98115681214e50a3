"""Rewrites that move padding between the geometry and memory."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_ops.core.rewrite import Priority, Rewritten
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.convolution import padding_modes
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.rewrites.decomposition import unfused
from jax_cudnn_ops.ops.convolution.unfused import with_epilogue

Margins = Sequence[tuple[int, int]]


def _padded(array: jax.Array, margins: Margins) -> jax.Array:
    """Adds zeros to the ends of the spatial axes; a negative margin cuts."""
    edges = [(0, 0, 0)] * 2 + [(low, high, 0) for low, high in margins]
    return lax.pad(array, jnp.zeros((), array.dtype), edges)


def _with_margins(
    problem: Convolution, priority: Priority, image_margins: Margins, output_margins: Margins
) -> Rewritten:
    """The same convolution between an image and an output that have been widened or cut."""
    lows = zip(problem.low, image_margins, output_margins, problem.stride)
    new_problem = replace(
        problem,
        image=tuple(size + sum(margin) for size, margin in zip(problem.image, image_margins)),
        output=tuple(size + sum(margin) for size, margin in zip(problem.output, output_margins)),
        low=tuple(low - image[0] + output[0] * stride for low, image, output, stride in lows),
    )
    by_place = (image_margins, [(0, 0)] * problem.rank, output_margins)
    first, second, result = (by_place[place] for place in problem.ROLES[problem.kind])

    def around(run: Callable[..., Arrays], a: jax.Array, b: jax.Array) -> Arrays:
        (value,) = run(_padded(a, first), _padded(b, second))
        return [_padded(value, [(-low, -high) for low, high in result])]

    changed = [(old, new) for old, new in zip(problem.tensors, new_problem.tensors) if old != new]
    return Rewritten(
        new_problem, priority, sum(old.nbytes + new.nbytes for old, new in changed), around
    )


def padded(problem: Convolution) -> Rewritten | None:
    """Writes out a padding that is not zeros."""
    if not problem.padding_mode:
        return None
    unpadded = padding_modes.without_padding(problem)
    traffic = 2 * unpadded.image_tensor.nbytes
    if problem.kind == "input_gradient":  # Its epilogue must follow the fold.
        unpadded, epilogue = unpadded.without_epilogue, unfused(problem)
        traffic += epilogue.traffic if epilogue else 0

    def around(run: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        if problem.kind != "input_gradient":
            return padding_modes.around(problem, run, *operands)
        folded = functools.partial(padding_modes.around, problem.without_epilogue, run)
        return with_epilogue(problem, folded, *operands)

    return Rewritten(unpadded, Priority.NORMAL, traffic, around)


def trimmed(problem: Convolution) -> Rewritten | None:
    """Cuts off outputs that see only padding, and the image's ends that negative padding drops."""
    if problem.is_fused:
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
    return _with_margins(problem, Priority.NORMAL, image_margins, output_margins)


def evenly_padded(problem: Convolution) -> Rewritten | None:
    """Writes out the padding that one end has more of: some engines take only even padding."""
    if problem.is_fused or problem.low == problem.high:
        return None
    pads = list(zip(problem.low, problem.high))
    if min(map(min, pads)) < 0:
        return None
    margins = [(low - min(low, high), high - min(low, high)) for low, high in pads]
    priority = Priority.PREFERRED if problem.is_depthwise else Priority.NORMAL
    return _with_margins(problem, priority, margins, [(0, 0)] * problem.rank)
