"""Times warps and resizes with their gradients, in both layouts, beside lax and PyTorch."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax.scipy.ndimage import map_coordinates
from tabulate import tabulate

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.core.problem import Sizes, spell

from benchmarks.command_line import chosen_cases
from benchmarks.gpu_time import Step, gpu_us

# Over the faster peer: the mean of a mode's channels-first cases, and each linear enlargement.
_LEAST_MEANS, _LEAST_SPEED = {"warps": 1.8, "filters": 4}, 0.97
_MOST_FIRST_SECONDS = 3


class Case(NamedTuple):
    """A "warp" moves each pixel by a normal displacement of spread 1, and makes its own grid."""

    mode: str
    dtype: str
    shape: Sizes  # Channels first.
    size: Sizes = ()
    antialias: bool = False
    align_corners: bool = False
    channels_last: bool = False

    @property
    def name(self) -> str:
        flags = (name for name in self._fields[-3:] if getattr(self, name))
        resized = ["to", spell(self.size)] * bool(self.size)
        return " ".join([self.mode, self.dtype, spell(self.shape), *resized, *flags])

    @property
    def group(self) -> str:
        is_filter = self.antialias or self.mode == "bicubic"
        return "warps" if self.mode == "warp" else "filters" if is_filter else "enlargements"

    @property
    def arguments(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("size", "mode", "antialias", "align_corners")
        }

    def ours(self, x: jax.Array, *flow: jax.Array) -> jax.Array:
        if not flow:
            return nn.interpolate(x, **self.arguments, channels_last=self.channels_last)
        grid = (jnp.stack(jnp.indices(self.shape[2:])[::-1], -1) + flow[0]) * self.scale - 1
        return nn.grid_sample(x, grid, align_corners=True, channels_last=self.channels_last)

    @property
    def scale(self) -> np.ndarray:
        """What takes a position, with the width's first, to between 0 and 2."""
        return np.array([2 / max(n - 1, 1) for n in reversed(self.shape[2:])], "float32")

    def lax(self, x: jax.Array, *flow: jax.Array) -> jax.Array:
        axis = x.ndim - 2 if self.channels_last else 0
        if flow:
            at = jnp.indices(self.shape[2:]) + jnp.moveaxis(flow[0][..., ::-1], -1, 1)
            plane: Any = functools.partial(map_coordinates, order=1)
            return jax.vmap(jax.vmap(plane, (axis, None), axis))(x, at)
        batch, channels, *spatial = self.shape
        shape = (batch, *self.size, channels) if axis else (batch, channels, *self.size)
        if not self.align_corners:
            return jax.image.resize(x, shape, self.mode, self.antialias)
        scale = np.float32([(m - 1) / (n - 1) for n, m in zip(spatial, self.size)])
        axes = (1, 2) if axis else (2, 3)
        return jax.image.scale_and_translate(x, shape, axes, scale, (1 - scale) / 2, self.mode)


_CHANNELS_FIRST = [
    Case("warp", "float32", (8, 3, 448, 1024)),
    Case("warp", "float32", (8, 64, 112, 256)),
    Case("warp", "float32", (1, 1, 160, 192, 224)),
    Case("bicubic", "float32", (16, 3, 1024, 1024), (336, 336), antialias=True),
    Case("bilinear", "float32", (16, 3, 1024, 1024), (256, 256), antialias=True),
    Case("bicubic", "float32", (16, 3, 256, 256), (1024, 1024)),
    Case("bilinear", "float16", (2, 54, 192, 288), (768, 1152)),
    Case("bilinear", "bfloat16", (16, 1024, 32, 32), (64, 64), align_corners=True),
    Case("bilinear", "bfloat16", (8, 256, 1, 1), (128, 128)),
]
CASES = _CHANNELS_FIRST + [
    c._replace(channels_last=True) for c in _CHANNELS_FIRST if c.shape[1] > 1
]


def _arrays(case: Case) -> list[jax.Array]:
    """The cotangent, the image and any flow."""
    batch, channels, *spatial = case.shape
    shapes = [
        (batch, *sizes, channels) if case.channels_last else (batch, channels, *sizes)
        for sizes in (case.size or spatial, spatial)
    ]
    shapes += [(batch, *spatial, len(spatial))] * (case.mode == "warp")
    noise = np.random.default_rng(0).normal(size=100_003).astype(jnp.dtype(case.dtype))
    return jax.block_until_ready(jax.device_put([np.resize(noise, shape) for shape in shapes]))


def _jax_step(layer: Callable[..., jax.Array], arrays: Sequence[jax.Array]) -> Step:
    def step(cotangent: jax.Array, *arrays: jax.Array) -> Any:
        y, pullback = jax.vjp(layer, *arrays)
        return y, *pullback(cotangent)

    return functools.partial(jax.jit(step).lower(*arrays).compile(), *arrays)


def _torch_step(case: Case, arrays: Sequence[jax.Array], dtype: str) -> Step:
    cotangent, x, *flow = (
        torch.from_dlpack(a).to(getattr(torch, dtype), copy=True) for a in arrays
    )
    axis = -1 if case.channels_last else 1
    inputs = [each.requires_grad_() for each in (x, *flow)]
    pixels = np.moveaxis(np.indices(case.shape[2:], "float32")[::-1], 0, -1)
    scale, identity = (
        torch.tensor(a, device=x.device) for a in (case.scale, (pixels * case.scale - 1).copy())
    )

    def step() -> Any:
        image = x.movedim(axis, 1)
        if flow:
            y = F.grid_sample(image, torch.addcmul(identity, flow[0], scale), align_corners=True)
        else:
            y = F.interpolate(image, **case.arguments)
        y = y.movedim(1, axis)
        return y.detach(), *torch.autograd.grad(y, inputs, cotangent)

    return step


def _assert_agree(case: Case, ours: Step, theirs: Step) -> None:
    """By norms, because rounding moves a few points of a warp across a kink."""
    for got, wanted in zip(ours(), theirs(), strict=True):
        got, wanted = (torch.from_dlpack(each).float() for each in (got, wanted))
        error = float((got - wanted).norm() / wanted.norm())
        assert error < 0.02, f"{case.name} is off by {error:.3g}"


def _first_call(case: Case, arrays: Sequence[jax.Array]) -> tuple[Step, float]:
    start = time.perf_counter()
    step = _jax_step(case.ours, arrays)
    jax.block_until_ready(step())
    return step, time.perf_counter() - start


def main() -> None:
    cases = chosen_cases(__doc__, CASES)
    inputs, rows, speeds = [*map(_arrays, cases)], [], dict[str, list[float]]()
    with tempfile.TemporaryDirectory() as cache, jco.options(cache_dir=cache):
        ours = [*map(_first_call, cases, inputs)]
        with ThreadPoolExecutor() as pool:  # XLA takes seconds over each.
            plain = [*pool.map(_jax_step, [case.lax for case in cases], inputs)]
        for case, arrays, (step, seconds), theirs in zip(cases, inputs, ours, plain):
            _assert_agree(case, step, _torch_step(case, arrays, "float32"))
            times = [*map(gpu_us, (theirs, _torch_step(case, arrays, case.dtype), step))]
            speed = min(times[:2]) / times[2]
            if case.size and not case.align_corners:
                _assert_agree(case, fused := _jax_step(jco.optimize(case.lax), arrays), theirs)
                times.append(gpu_us(fused))
            if not case.channels_last:
                speeds.setdefault(case.group, []).append(speed)
            is_met = speed >= _LEAST_SPEED and seconds <= _MOST_FIRST_SECONDS
            rows.append(
                [case.name, f"{speed:.2f}x", f"{seconds:.1f}", "MISSED" * (not is_met), *times]
            )
    headers = ["case", "speed", "first call, s", "", "lax, us", "PyTorch", "nn", "optimize"]
    print(tabulate(rows, headers, "pipe", floatfmt=".0f", disable_numparse=[2]))
    for group in _LEAST_MEANS.keys() & speeds.keys():
        mean, least = statistics.geometric_mean(speeds[group]), _LEAST_MEANS[group]
        print(f"{group}: {mean:.2f}x, for a target of {least}x", "MISSED" * (mean < least))


if __name__ == "__main__":
    main()
