"""Nearest and linear resampling, and the tables that say which inputs make each output."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from jax_cudnn_ops.core.problem import (
    CHANNELS,
    Distribution,
    Factor,
    Problem,
    Sizes,
    Tensor,
    lift,
    spell,
    summed_as,
)


class Table(NamedTuple):
    """Along one axis, result `i` weighs the operand's elements from `starts[i]` on."""

    starts: np.ndarray
    weights: np.ndarray


def _table(results: np.ndarray, sources: np.ndarray, weights: np.ndarray, shape: Sizes) -> Table:
    """Of a sparse matrix, given by its entries."""
    (count, size), exists = shape, weights != 0
    results, sources, weights = results[exists], sources[exists], weights[exists]
    starts = np.full(count, size)
    np.minimum.at(starts, results, sources)
    taps = (sources - starts[results]).max() + 1
    starts = np.minimum(starts, size - taps)
    table = np.zeros((count, taps))
    np.add.at(table, (results, sources - starts[results]), weights)
    return Table(starts.astype("int32"), table)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interpolation(Problem):
    """Kinds: forward, and its transpose, the gradient."""

    channels: int
    image: Sizes
    output: Sizes
    mode: str  # "nearest" or "linear"
    steps: tuple[float, ...]  # The distance between outputs, in inputs.
    # Whether positions are counted from an element's edge, rather than from its center.
    half_pixel: bool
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

    def test_data(self, tensor: Tensor) -> Distribution:
        return Distribution(0, 0) if tensor.dtype == "int32" else super().test_data(tensor)

    def table(self, axis: int) -> Table:
        size, count = self.image[axis], self.output[axis]
        outputs, step, half = np.arange(count), self.steps[axis], self.half_pixel / 2
        if self.mode == "nearest":
            # PyTorch finds the position in f32, which decides those that fall on a border.
            dtype = "float32" if count < 2**23 else "float64"
            at = np.floor((outputs + half).astype(dtype) * np.array(step, dtype))
            inputs, weights = np.minimum(at.astype(int), size - 1), np.ones(count)
        else:
            share, below = np.modf(np.clip((outputs + half) * step - half, 0, size - 1))
            inputs = np.minimum(np.concatenate([below, below + 1]).astype(int), size - 1)
            outputs, weights = np.tile(outputs, 2), np.concatenate([1 - share, share])
        if self.kind == "forward":
            return _table(outputs, inputs, weights, (count, size))
        return _table(inputs, outputs, weights, (size, count))

    def _details(self) -> list[str]:
        shapes = (spell((self.batch, self.channels, *sizes)) for sizes in (self.image, self.output))
        return [" -> ".join(shapes), self.mode]
