"""Resampling by a filter that treats each axis alone."""

import dataclasses
from typing import Self

import numpy as np

from jax_cudnn_ops.core.problem import (
    CHANNELS,
    Factor,
    Problem,
    Sizes,
    Tensor,
    lift,
    spell,
    summed_as,
)
from jax_cudnn_ops.ops.interpolation.tables import Axis, Table, table_of

_UNIT = Table(np.zeros(1, "int32"), np.ones((1, 1)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interpolation(Problem):
    """Kinds: forward, and its transpose, the gradient."""

    channels: int
    image: Sizes
    output: Sizes
    # "nearest", "linear", "lanczos3" or "lanczos5"; "cubic" as in Pillow, or "bicubic" as in
    # OpenCV; "area" as in PyTorch, or "box", which is JAX's "area".
    mode: str
    steps: tuple[float, ...]  # The distance between outputs, in inputs.
    # Whether positions are counted from an element's edge, rather than from its center.
    half_pixel: bool
    antialias: bool = False  # Where an axis shrinks, the filter widens with the step.
    position_type: str | None = None  # Of `jax.image.resize`, whose roundings are then kept.
    # Where the tables are operands too, the most taps along each axis.
    taps: Sizes | None = None

    @property
    def name(self) -> str:
        return "interpolate"

    @property
    def extents(self) -> tuple[Sizes, Sizes]:
        """Of the operand, and of the result."""
        return (self.image, self.output) if self.kind == "forward" else (self.output, self.image)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        x = Tensor((self.batch, self.channels, *self.extents[0]), self.dtype)
        if self.taps is None:
            return (x,)
        rows = sum(lift(self.extents[1], 3, 1))
        weights = Tensor((rows * max(self.taps),), summed_as(self.dtype), batched=False)
        return x, Tensor((rows,), "int32", batched=False), weights

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (Tensor((self.batch, self.channels, *self.extents[1]), self.dtype),)

    def shard(self, factor: Factor, count: int) -> Self | str:
        if factor == CHANNELS:
            return self._divided(count, "channels")
        return super().shard(factor, count)

    @property
    def axes(self) -> list[Axis]:
        shared = self.mode, self.half_pixel, self.antialias, self.position_type or "float64"
        return [
            Axis(n, m, step, *shared) for n, m, step in zip(self.image, self.output, self.steps)
        ]

    def table(self, axis: int) -> Table:
        return table_of(self.axes[axis], self.kind != "forward")

    @property
    def tables(self) -> list[Table]:
        """For three axes, as the kernel has them."""
        rank = len(self.image)
        return [*[_UNIT] * (3 - rank), *map(self.table, range(rank))]

    def constant_operands(self) -> dict[int, np.ndarray]:
        if self.taps is None:
            return {}
        tables, most = self.tables, max(self.taps)
        padded = [np.pad(t.weights, [(0, 0), (0, most - n)]) for t, n in zip(tables, self.taps)]
        weights = np.concatenate(padded).ravel().astype(self.operands[2].dtype)
        return {1: np.concatenate([table.starts for table in tables]), 2: weights}

    def _details(self) -> list[str]:
        shapes = (spell((self.batch, self.channels, *sizes)) for sizes in (self.image, self.output))
        return [" -> ".join(shapes), self.mode, *["antialiased"] * self.antialias]
