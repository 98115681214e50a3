"""Interpolation, as PyTorch defines it."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_cudnn_ops.nn.arguments import Size, WindowedArguments
from jax_cudnn_ops.ops.dispatch import dispatch
from jax_cudnn_ops.ops.interpolation import rules
from jax_cudnn_ops.ops.interpolation.problem import Interpolation

_LINEAR_MODES = ("linear", "bilinear", "trilinear")
_FILTER_OF = {"nearest-exact": "nearest", **dict.fromkeys(_LINEAR_MODES, "linear")}


def interpolate(
    x: ArrayLike,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    antialias: bool = False,
    channels_last: bool = False,
) -> jax.Array:
    """Resamples the spatial axes to `size`, or by `scale_factor`."""
    call = WindowedArguments("interpolate", channels_last, x=x)
    filters = [_LINEAR_MODES[call.rank - 1], *["bicubic"] * (call.rank == 2)]
    word, modes = str(mode).lower(), ("nearest", "nearest-exact", *filters, "area")
    call.require(
        word in (*modes, "linear"),
        f"with {call.rank} spatial axes, mode must be one of {modes}, got {mode!r}",
    )
    antialias, is_aligned = (
        call.flag("antialias", antialias),
        call.flag("align_corners", align_corners),
    )
    is_filter = word in (*filters, "linear")
    for name, is_given in (("align_corners", align_corners is not None), ("antialias", antialias)):
        call.require(is_filter or not is_given, f"{name} is for the linear and bicubic modes only")
    if not (word.startswith("nearest") or jnp.issubdtype(call.dtype, jnp.inexact)):
        raise call.error(f"x must be floating-point for mode={mode!r}", TypeError)
    call.require((size is None) != (scale_factor is None), "give either size or scale_factor")
    call.require_static_image()
    if size is not None:
        output = call.sizes("size", size)
        steps = [n / m for n, m in zip(call.spatial, output)]
    else:
        factors = [
            call.real("scale_factor", f) for f in call.per_axis("scale_factor", scale_factor)
        ]
        call.require(
            all(1 <= n * f < math.inf for n, f in zip(call.spatial, factors)),
            f"scale_factor must leave each axis a finite size of at least 1, got {scale_factor!r}",
        )
        output = tuple(math.floor(n * f) for n, f in zip(call.spatial, factors))
        # An axis that keeps its size is copied. Some of PyTorch's nearest kernels resample it, and
        # so do its bicubic ones without antialiasing.
        may_copy = word != "bicubic" or antialias
        steps = [
            1 if n == m and may_copy else 1 / f for n, m, f in zip(call.spatial, output, factors)
        ]
    if is_aligned:
        steps = [(n - 1) / (m - 1) if m > 1 else 0 for n, m in zip(call.spatial, output)]
    problem = Interpolation(
        kind="forward",
        dtype=call.dtype,
        batch=call.batch,
        channels=call.channels,
        channels_last=call.channels_last,
        image=call.spatial,
        output=output,
        mode="cubic" if word == "bicubic" and antialias else _FILTER_OF.get(word, word),
        # With antialiasing, PyTorch aligns the corners by the step alone.
        half_pixel=word != "nearest" and (antialias or not is_aligned),
        antialias=antialias,
        steps=tuple(steps),
    )
    return dispatch(rules.interpolate, problem, call.arrays["x"])
