"""How far two runs' results are apart."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_ops.diagnostics.step import is_array

Results = dict[str, np.ndarray]  # By their paths.


def on_host(tree: Any, prefix: str) -> Results:
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if isinstance(leaf, numbers.Number) or (is_array(leaf) and leaf.dtype != jax.dtypes.float0):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            found[f"{prefix}/{name}".rstrip("/")] = np.array(jax.device_get(leaf))
    return found


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype("complex128" if np.iscomplexobj(array) else "float64")


def _magnitude(array: np.ndarray) -> float:
    wide = _wide(array)
    return float(np.abs(wide[np.isfinite(wide)]).max(initial=0))


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    if first.shape != second.shape:
        return math.inf
    first, second = _wide(first), _wide(second)
    differ = (first != second) & ~(np.isnan(first) & np.isnan(second))
    distance = float(np.abs(first[differ] - second[differ]).max(initial=0))
    return math.inf if math.isnan(distance) else distance


def largest_difference(actual: Results, expected: Results) -> tuple[float, str]:
    """Relative to the largest magnitude in the expected array, and that array's path.

    A norm cancels the gradient of a bias before it, which leaves only rounding. So a vector also
    takes the magnitude of the weights beside it.
    """
    if unmatched := actual.keys() ^ expected.keys():
        return math.inf, min(unmatched)
    axes = [sum(size > 1 for size in array.shape) for array in expected.values()]
    magnitudes = list(map(_magnitude, expected.values()))
    worst = 0.0, ""
    for at, (path, array) in enumerate(expected.items()):
        beside = [n for n in (at - 1, at + 1) if 0 <= n < len(axes) and axes[at] == 1 < axes[n]]
        scale = max(magnitudes[n] for n in (at, *beside))
        if distance := _distance(actual[path], array):
            worst = max(worst, (distance / scale if scale else math.inf, path))
    return worst
