"""The resampling filters, and the tables that say which inputs make each output along an axis."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_cudnn_ops.core.problem import Sizes


class Axis(NamedTuple):
    """`Interpolation` describes the fields."""

    size: int
    outputs: int
    step: float
    mode: str
    half_pixel: bool
    antialias: bool
    position_type: str

    @property
    def is_copied(self) -> bool:
        return self.size == self.outputs and self.step == 1


class Table(NamedTuple):
    """Result `i` weighs the operand's elements from `starts[i]` on."""

    starts: np.ndarray
    weights: np.ndarray


def _cubic(a: float, x: np.ndarray) -> np.ndarray:
    """Keys's family, whose slope at 1 is `a`."""
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * (x - 2) ** 2)


def _lanczos(lobes: int, x: np.ndarray) -> np.ndarray:
    return np.sinc(x) * np.sinc(x / lobes)


# Each one's radius, and its weight at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "linear": (1, lambda x: 1 - x),
    "cubic": (2, functools.partial(_cubic, -0.5)),
    "bicubic": (2, functools.partial(_cubic, -0.75)),
    "lanczos3": (3, functools.partial(_lanczos, 3)),
    "lanczos5": (5, functools.partial(_lanczos, 5)),
}
# For each output, a row of inputs and one of their weights.
_Taps = tuple[np.ndarray, np.ndarray]


def _scaled(axis: Axis, offset: float, dtype: str) -> np.ndarray:
    return (np.arange(axis.outputs)[:, None] + offset).astype(dtype) * np.array(axis.step, dtype)


def _run_from(first: np.ndarray, length: float) -> np.ndarray:
    """All the inputs that an interval of this length can touch."""
    return np.floor(first).astype(int) + np.arange(math.ceil(length) + 2)


def _nearest(axis: Axis) -> _Taps:
    # PyTorch finds the position in f32, which decides those that fall on a border.
    at = _scaled(axis, axis.half_pixel / 2, "float32" if axis.outputs < 2**23 else "float64")
    return np.minimum(np.floor(at).astype(int), axis.size - 1), np.ones(at.shape)


def _area(axis: Axis) -> _Taps:
    """Every input that an output touches counts alike."""
    edges = np.arange(axis.outputs + 1)[:, None] * axis.size
    inputs = _run_from(edges[:-1] // axis.outputs, axis.size / axis.outputs)
    return inputs, 1.0 * (inputs * axis.outputs < edges[1:])


def _box(axis: Axis) -> _Taps:
    """An input counts by its overlap with the output."""
    start = _scaled(axis, 0, axis.position_type)
    stop, inputs = start + np.array(axis.step, start.dtype), _run_from(start, axis.step)
    return inputs, np.maximum(np.minimum(stop, inputs + 1) - np.maximum(start, inputs), 0)


def _filtered(axis: Axis) -> _Taps:
    (radius, weight_at), half = _FILTERS[axis.mode], axis.half_pixel / 2
    stretch = max(axis.step, 1) if axis.antialias else 1
    centers = (_scaled(axis, half, axis.position_type) - half).astype(float)
    inputs = _run_from(centers - radius * stretch, 2 * radius * stretch)
    distances = np.abs(inputs - centers) / stretch
    weights = np.where(distances < radius, weight_at(distances), 0)
    # Only this filter repeats the border. The others drop what lies beyond it.
    return (inputs.clip(0, axis.size - 1) if axis.mode == "bicubic" else inputs), weights


def _banded(results: np.ndarray, sources: np.ndarray, weights: np.ndarray, shape: Sizes) -> Table:
    """Of a sparse matrix, given by its entries."""
    count, size = shape
    starts = np.full(count, size)
    np.minimum.at(starts, results, sources)
    taps = (sources - starts[results]).max() + 1
    starts = np.minimum(starts, size - taps)
    table = np.zeros((count, taps))
    np.add.at(table, (results, sources - starts[results]), weights)
    return Table(starts.astype("int32"), table)


@functools.lru_cache(32)
def table_of(axis: Axis, is_transposed: bool) -> Table:
    if axis.is_copied:
        return Table(np.arange(axis.size, dtype="int32"), np.ones((axis.size, 1)))
    find = {"nearest": _nearest, "area": _area, "box": _box}.get(axis.mode, _filtered)
    inputs, weights = find(axis)
    weights = np.where((inputs >= 0) & (inputs < axis.size), weights, 0)
    weights /= weights.sum(1, keepdims=True)
    outputs, taps = weights.nonzero()
    inputs, weights = inputs[outputs, taps], weights[outputs, taps]
    if is_transposed:
        return _banded(inputs, outputs, weights, (axis.size, axis.outputs))
    return _banded(outputs, inputs, weights, (axis.outputs, axis.size))
