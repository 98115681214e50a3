"""lax's windowed reductions as pooling Problems."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_ops.core.problem import Sizes
from jax_cudnn_ops.ops.pooling.problem import Pooling


def read_pooling(
    mode: str,
    image: Any,
    output: Any,
    *,
    window_dimensions: Sizes,
    window_strides: Sizes,
    padding: Sequence[tuple[int, int]],
    base_dilation: Sizes | None = None,
    window_dilation: Sizes | None = None,
    **unused: Any,
) -> Pooling:
    """Takes abstract values and an equation's parameters. A sum is an average over 1.

    Axes before the first that has a window are the batch, or the batch and channels if no axis
    follows the last that has one. Those that follow are channels.
    """
    ones = (1,) * image.ndim
    dilation = window_dilation or ones
    axes = zip(window_dimensions, window_strides, base_dilation or ones, map(tuple, padding))
    windowed = [axis for axis, geometry in enumerate(axes) if geometry != (1, 1, 1, (0, 0))]
    start, stop = (windowed[0], windowed[-1] + 1) if windowed else (image.ndim, image.ndim)
    leading, trailing = image.shape[:start], image.shape[stop:]

    def spatial(sizes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(n if jax.export.is_symbolic_dim(n) else int(n) for n in sizes[start:stop])

    problem = Pooling(
        kind="forward",
        mode=mode,
        dtype=image.dtype.name,
        batch=math.prod(leading if trailing else leading[:1]),
        channels=math.prod(trailing or leading[1:]),
        channels_last=bool(trailing),
        image=spatial(image.shape),
        output=spatial(output.shape),
        window=spatial(window_dimensions),
        stride=spatial(window_strides),
        dilation=spatial(dilation),
        low=spatial([low for low, _ in padding]),
        high=spatial([high for _, high in padding]),
    )
    return dataclasses.replace(problem, divisor=1) if mode == "avg" else problem


def as_planes(problem: Pooling, array: jax.Array, extents: Sizes) -> jax.Array:
    """One of the equation's arrays as the Problem takes it. `as_given` is the way back."""
    if not problem.channels_last:
        return array.reshape(problem.batch, problem.channels, *extents)
    return jnp.moveaxis(array.reshape(problem.batch, *extents, problem.channels), -1, 1)


def as_given(problem: Pooling, planes: jax.Array, shape: Sizes) -> jax.Array:
    return (jnp.moveaxis(planes, 1, -1) if problem.channels_last else planes).reshape(shape)
