"""Sampling at a grid's points, as PyTorch defines it."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_cudnn_ops.core.problem import FLOATS, summed_as
from jax_cudnn_ops.nn.arguments import WindowedArguments
from jax_cudnn_ops.ops.dispatch import dispatch
from jax_cudnn_ops.ops.grid_sample import rules
from jax_cudnn_ops.ops.grid_sample.problem import PADDING_MODES, GridSample

_MODES = ("bilinear", "nearest")


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
    *,
    channels_last: bool = False,
) -> jax.Array:
    """Samples `x` at the points of `grid`, whose last axis has (x, y) or (x, y, z) from -1 to 1."""
    call = WindowedArguments("grid_sample", channels_last, x=x, grid=grid)
    call.require("grid" in call.arrays, "grid must be an array, got None")
    x, grid = call.arrays["x"], call.arrays["grid"]
    call.require(call.rank > 1, "x must have 2 or 3 spatial axes")
    call.require_static_image()
    call.require(
        grid.ndim == x.ndim and (grid.shape[0], grid.shape[-1]) == (call.batch, call.rank),
        f"grid must have x's batch, {call.rank} spatial axes, and {call.rank} coordinates last",
    )
    mode, padding_mode = (
        call.word("mode", mode, _MODES),
        call.word("padding_mode", padding_mode, PADDING_MODES),
    )
    if grid.dtype.name not in FLOATS:
        raise call.error("grid must be real floating-point", TypeError)
    if not (mode == "nearest" or jnp.issubdtype(x.dtype, jnp.inexact)):
        raise call.error(f"x must be floating-point for mode={mode!r}", TypeError)
    # A grid is never rounded to 16 bits, which could not tell an image's pixels apart.
    is_kept = grid.dtype == x.dtype or x.dtype.name not in FLOATS
    problem = GridSample(
        kind="forward",
        dtype=x.dtype.name,
        grid_dtype=grid.dtype.name if is_kept else summed_as(x.dtype.name),
        batch=call.batch,
        channels=call.channels,
        channels_last=call.channels_last,
        image=call.spatial,
        output=grid.shape[1:-1],
        mode=mode,
        padding_mode=padding_mode,
        align_corners=call.flag("align_corners", align_corners),
    )
    return dispatch(rules.grid_sample, problem, x, grid)
