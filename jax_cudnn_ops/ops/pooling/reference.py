"""Pooling and its derivatives, by windowed reductions, gathers and scatters."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_ops.core.arrays import filled, widened
from jax_cudnn_ops.core.problem import Sizes, Tensor
from jax_cudnn_ops.ops.pooling.problem import Pooling

_NOWHERE = np.iinfo(np.int32).max


def _along(axis: int, values: Any, rank: int) -> Any:
    """Shapes a vector to broadcast along one spatial axis."""
    return values.reshape([1, 1] + [-1 if a == axis else 1 for a in range(rank)])


def window_bounds(problem: Pooling, axis: int, o: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Where along an axis the windows of outputs `o`, or of all, start and end."""
    image, output = problem.image[axis], problem.output[axis]
    o = np.arange(output) if o is None else o
    if problem.adaptive:
        return o * image // output, -(-(o + 1) * image // output)
    starts = o * problem.stride[axis] - problem.low[axis]
    return starts, starts + problem.span[axis]


def _starts(problem: Pooling, axis: int) -> np.ndarray:
    # A long axis must not become a table in the program. Adaptive bounds need 64 bits.
    o = None if problem.adaptive else jnp.arange(problem.output[axis], dtype="int32")
    return _along(axis, window_bounds(problem, axis, o)[0].astype("int32"), problem.rank)


def _unravel(index: jax.Array, sizes: Sizes) -> list[jax.Array]:
    return [index // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]


def positions_of(problem: Pooling, taps: jax.Array) -> jax.Array:
    """Taps as flat positions in a channel's plane; -1 where a window lies wholly in padding."""
    position: Any = 0
    inside: Any = True
    for axis, tap in enumerate(_unravel(taps.astype("int32"), problem.window)):
        at = _starts(problem, axis) + tap * problem.dilation[axis]
        position = position * problem.image[axis] + at
        inside &= (at >= 0) & (at < problem.image[axis])
    return jnp.where(inside, position, -1)


def _taps_of(problem: Pooling, positions: jax.Array) -> jax.Array:
    tap: Any = 0
    for axis, at in enumerate(_unravel(positions, problem.image)):
        tap = tap * problem.window[axis] + (at - _starts(problem, axis)) // problem.dilation[axis]
    return jnp.where(positions == _NOWHERE, 0, tap).astype(problem.taps_tensor.dtype)


def _reduce(problem: Pooling, operands: Any, identities: Any, combine: Any) -> Any:
    """Reduces each window of an array, or of a tuple of them."""
    stride = problem.stride
    padding = [(low, max(overhang, 0)) for low, overhang in zip(problem.low, problem.overhang)]
    if problem.adaptive:
        # Laid side by side and filled up to one length, the windows are regular.
        stride, padding = problem.window, [(0, 0)] * problem.rank
        for axis, length in enumerate(problem.window):
            starts, ends = window_bounds(problem, axis)
            at = starts[:, None] + np.arange(length)
            at = np.where(at < ends[:, None], at, problem.image[axis]).ravel()
            operands = jax.tree.map(
                lambda array, identity, at=at, axis=axis: jnp.take(
                    array, at, axis + 2, fill_value=identity.item()
                ),
                operands,
                identities,
            )
    return lax.reduce_window(
        operands,
        identities,
        combine,
        (1, 1, *problem.window),
        (1, 1, *stride),
        [(0, 0), (0, 0), *padding],
        window_dilation=(1, 1, *problem.dilation),
    )


def _lowest(dtype: Any) -> np.ndarray:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return np.array(False if dtype == jnp.bool_ else jnp.iinfo(dtype).min, dtype)
    infinity = np.array(-np.inf, dtype)  # Some 8-bit types have none.
    return infinity if np.isinf(infinity) else np.array(jnp.finfo(dtype).min, dtype)


def _argmax(problem: Pooling, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    def better(a: Any, b: Any) -> Any:
        # As in PyTorch: the first of equal maxima wins, and so does the last NaN.
        (value_a, at_a), (value_b, at_b) = a, b
        nan_a, nan_b = lax.ne(value_a, value_a), lax.ne(value_b, value_b)
        by_value = (value_a > value_b) | ((value_a == value_b) & (at_a < at_b))
        a_wins = by_value | (nan_a & (~nan_b | (at_a > at_b)))
        return lax.select(a_wins, value_a, value_b), lax.select(a_wins, at_a, at_b)

    plane = jnp.arange(math.prod(problem.image), dtype="int32").reshape(1, 1, *problem.image)
    positions = filled(Tensor(x.shape, "int32"), 0, x) + plane
    y, winners = _reduce(problem, (x, positions), (_lowest(x.dtype), np.int32(_NOWHERE)), better)
    return y, _taps_of(problem, winners)


def _counts(problem: Pooling, axis: int, dtype: Any) -> jax.Array:
    """Along one axis, how many positions each window averages."""
    low, high = (problem.low[axis], problem.high[axis]) if problem.count_padding else (0, 0)

    def listed(start: int, stop: int) -> jax.Array:
        starts, ends = window_bounds(problem, axis, np.arange(start, stop))
        counts = np.minimum(ends, problem.image[axis] + high) - np.maximum(starts, -low)
        # A window wholly in the padding sums to zero, and stays zero.
        return jnp.asarray(np.maximum(counts, 1), dtype)

    # Only the windows at the ends differ, and the axis may be far too long to list.
    output, stride = problem.output[axis], problem.stride[axis]
    first = output if problem.adaptive else min(-(-problem.low[axis] // stride), output)
    last = max(output + min(-problem.overhang[axis] // stride, 0), first)
    whole = jnp.full(last - first, problem.window[axis], dtype)
    counts = jnp.concatenate([listed(0, first), whole, listed(last, output)])
    return _along(axis, counts, problem.rank)


def _average(problem: Pooling, x: jax.Array) -> jax.Array:
    counts = (_counts(problem, axis, x.dtype) for axis in range(problem.rank))
    divisor = problem.divisor or functools.reduce(jnp.multiply, counts)
    return _reduce(problem, x, np.zeros((), x.dtype), lax.add) / divisor


def _planes(array: jax.Array) -> jax.Array:
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def gather(image: jax.Array, positions: jax.Array) -> jax.Array:
    """Each channel's values at flat positions, and zero for positions outside its plane."""
    planes = _planes(image)
    at = jnp.where(positions < 0, planes.shape[2], positions)
    return jnp.take_along_axis(planes, _planes(at), 2, mode="fill", fill_value=0).reshape(at.shape)


def scatter(how: str, into: jax.Array, positions: jax.Array, values: jax.Array) -> jax.Array:
    def one_plane(plane: jax.Array, at: jax.Array, new: jax.Array) -> jax.Array:
        return getattr(plane.at[at], how)(new, mode="drop", wrap_negative_indices=False)

    planes = jax.vmap(jax.vmap(one_plane))(_planes(into), _planes(positions), _planes(values))
    return planes.reshape(into.shape)


def run(problem: Pooling, *operands: jax.Array) -> list[jax.Array]:
    *winners, source = operands
    if problem.negated:
        y, *rest = run(dataclasses.replace(problem, negated=False), -source)
        return [-y, *rest]
    if problem.is_empty:
        lowest = problem.mode == "max" and problem.kind in ("forward", "argmax")
        values = (_lowest(source.dtype) if lowest else 0, 0)
        return [filled(tensor, value, source) for tensor, value in zip(problem.results, values)]
    if problem.kind == "argmax":
        return list(_argmax(problem, source))
    if (problem.mode, problem.kind) == ("max", "forward"):
        return [_reduce(problem, source, _lowest(source.dtype), lax.max)]

    wide = widened(source)
    zeros = filled(problem.image_tensor._replace(dtype=wide.dtype.name), 0, source)
    if problem.mode == "max":
        taps = _argmax(problem, winners[0])[1] if problem.by_value else winners[0]
        at = positions_of(problem, taps)
        result = gather(wide, at) if problem.kind == "tangent" else scatter("add", zeros, at, wide)
    elif problem.kind == "gradient":
        (result,) = jax.linear_transpose(functools.partial(_average, problem), zeros)(wide)
    else:
        result = _average(problem, wide)
    return [result.astype(problem.dtype)]


def run_differentiably(problem: Pooling, *operands: jax.Array) -> list[jax.Array]:
    """JAX has no derivative of the search for winners, so a maximum takes its own from theirs."""
    *winners, source = operands
    if problem.mode == "avg" or problem.kind not in ("forward", "argmax"):
        return run(problem, *map(lax.stop_gradient, winners), source)

    @jax.custom_jvp
    def maximum(x: jax.Array) -> jax.Array:
        return run(problem, x)[0]

    def taps_of(x: jax.Array) -> jax.Array:
        return run(dataclasses.replace(problem, kind="argmax"), lax.stop_gradient(x))[1]

    maximum.defjvps(
        lambda dx, _, x: gather(widened(dx), positions_of(problem, taps_of(x))).astype(x.dtype)
    )
    return [maximum(source), *[taps_of(source)] * (problem.kind == "argmax")]
