"""Moves positions into a convolution's channels. widening.py says when, and how many."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_ops.core.problem import Sizes
from jax_cudnn_ops.core.rewrite import Priority, Rewritten
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.convolution.nan_repair import nan_repair
from jax_cudnn_ops.ops.convolution.problem import Convolution

_ALIGNED_BYTES = 16
# The new problem has an ordinary shape, for which cuDNN ranks its engines well.
_MOST_CANDIDATES = 10


class _Map(NamedTuple):
    """A linear map of one tensor into the new problem's, and its transpose."""

    into: Callable[[jax.Array], jax.Array]
    back: Callable[[jax.Array], jax.Array]


def _mapped(
    problem: Convolution, new: Convolution, maps: Sequence[_Map], traffic: int, adds_zeros: bool
) -> Rewritten:
    """`maps` are the image's, the filter's and the output's."""
    first, second, result = (maps[role] for role in problem.ROLES[problem.kind])

    def around(run: Callable[..., Arrays], a: jax.Array, b: jax.Array) -> Arrays:
        return [result.back(*run(first.into(a), second.into(b)))]

    traffic += problem.filter_tensor.nbytes + new.filter_tensor.nbytes
    repair = nan_repair(problem) if adds_zeros else None
    return Rewritten(new, Priority.NORMAL, traffic, around, repair, adds_zeros, _MOST_CANDIDATES)


def _resized(array: jax.Array, shape: Sizes) -> jax.Array:
    """Cuts the far ends, or adds zeros to them."""
    edges = [(0, new - old, 0) for old, new in zip(array.shape, shape)]
    return lax.pad(array, jnp.zeros((), array.dtype), edges)


def _blocks_into_channels(
    extents: Sizes, factors: Sizes, counts: Sizes, channels: int, width: int
) -> _Map:
    """Makes each of `counts` blocks of `factors` positions one position of `width` channels."""
    rank = len(extents)
    whole = [n * f for n, f in zip(counts, factors)]
    interleaved = [size for pair in zip(counts, factors) for size in pair]
    order = (0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)
    used = math.prod(factors) * channels

    def into(array: jax.Array) -> jax.Array:
        batch = len(array)
        array = _resized(jnp.moveaxis(array, 1, -1), (batch, *whole, channels))
        array = array.reshape(batch, *interleaved, channels).transpose(order)
        return jnp.moveaxis(
            _resized(array.reshape(batch, *counts, used), (batch, *counts, width)), -1, 1
        )

    def back(array: jax.Array) -> jax.Array:
        batch = len(array)
        array = jnp.moveaxis(array, 1, -1)[..., :used].reshape(batch, *counts, *factors, channels)
        array = array.transpose(np.argsort(order)).reshape(batch, *whole, channels)
        return jnp.moveaxis(_resized(array, (batch, *extents, channels)), -1, 1)

    return _Map(into, back)


def folded(problem: Convolution, image_factors: Sizes, output_factors: Sizes) -> Rewritten | None:
    """Folds blocks of image positions into channels, and blocks of outputs into features.

    Along each axis a block of outputs must advance by whole blocks of the image.
    """
    # Each output of a block has its own copy of the filter. Their gradients are parts of one sum.
    if problem.rounds_parts and math.prod(output_factors) > 1:
        return None
    alignment = _ALIGNED_BYTES // jnp.dtype(problem.dtype).itemsize
    channels, features = (
        -(-math.prod(factors) * count // alignment) * alignment
        for factors, count in (
            (image_factors, problem.channels),
            (output_factors, problem.features),
        )
    )
    low = tuple(-(-before // f) for before, f in zip(problem.low, image_factors))
    # In image positions from the start of a new window: where each output's old window starts.
    starts = [
        [blocks * f - before + member * stride for member in range(r)]
        for blocks, f, before, r, stride in zip(
            low, image_factors, problem.low, output_factors, problem.stride
        )
    ]
    reach = tuple(along[-1] + span for along, span in zip(starts, problem.span))
    new = replace(
        problem,
        channels_last=True,
        channels=channels,
        features=features,
        image=tuple(-(-n // f) for n, f in zip(problem.image, image_factors)),
        output=tuple(-(-n // r) for n, r in zip(problem.output, output_factors)),
        window=tuple(-(-n // f) for n, f in zip(reach, image_factors)),
        stride=tuple(r * s // f for r, s, f in zip(output_factors, problem.stride, image_factors)),
        dilation=(1,) * problem.rank,
        low=low,
    )
    # cuDNN takes no image that outlasts the last window by a stride.
    new = replace(new, image=tuple(n + min(past, 0) for n, past in zip(new.image, new.overhang)))
    taps = _blocks_into_channels(reach, image_factors, new.window, problem.channels, channels)
    corners = [
        [along[member] for along, member in zip(starts, members)]
        for members in np.ndindex(output_factors)
    ]

    def spread(w: jax.Array) -> jax.Array:
        def copy_at(corner: Sequence[int]) -> jax.Array:
            axes = zip(corner, reach, problem.span, problem.dilation)
            edges = [(at, end - at - span, d - 1) for at, end, span, d in axes]
            return lax.pad(w, jnp.zeros((), w.dtype), [(0, 0, 0)] * 2 + edges)

        copies = jnp.concatenate([copy_at(corner) for corner in corners])
        return taps.into(_resized(copies, (features, *copies.shape[1:])))

    def collect(wide: jax.Array) -> jax.Array:
        copies = taps.back(wide)

        def copy_at(number: int, corner: Sequence[int]) -> jax.Array:
            axes = zip(corner, problem.span, problem.dilation)
            own = slice(number * problem.features, (number + 1) * problem.features)
            return copies[own, :, *(slice(at, at + span, d) for at, span, d in axes)]

        return functools.reduce(jnp.add, map(copy_at, itertools.count(), corners))

    image = _blocks_into_channels(
        problem.image, image_factors, new.image, problem.channels, channels
    )
    output = _blocks_into_channels(
        problem.output, output_factors, new.output, problem.features, features
    )

    def fold_what_is_read(x: jax.Array) -> jax.Array:
        read = (n + min(past, 0) for n, past in zip(problem.image, problem.overhang))
        return image.into(_resized(x, (*x.shape[:2], *read)))

    # The zeros that fill a last block of outputs would meet unread positions, which may hold NaN.
    is_filled = any(n % r for n, r in zip(problem.output, output_factors))
    maps = (
        image._replace(into=fold_what_is_read) if is_filled else image,
        _Map(spread, collect),
        output,
    )
    # Folding only the last axis of channels-last data moves nothing.
    traffic = sum(
        old.nbytes + fresh.nbytes
        for old, fresh, factors in (
            (problem.image_tensor, new.image_tensor, image_factors),
            (problem.output_tensor, new.output_tensor, output_factors),
        )
        if old.size != fresh.size
        or math.prod(factors[:-1]) > 1
        or not (problem.channels_last or old.shape[1] == 1)
    )
    weights = math.prod(new.window) * math.prod(image_factors)
    return _mapped(problem, new, maps, traffic, weights > math.prod(problem.window))
