"""Times the cases that are far from an ordinary layer, and first calls that could stall."""

import argparse
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tabulate import tabulate

import jax_cudnn_ops as jco
from jax_cudnn_ops.diagnostics.wall_clock import seconds_a_call

from benchmarks.layers.workloads import Workload

Row = tuple[str, str, str, bool]
_MOST_SECONDS_A_PASS = 10
_MOST_IN_TF32 = 1.3  # Over cuDNN's time.
_HOLE = 2**26


def _random(shape: Sequence[int], dtype: str) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, dtype)


def _with_gradients(layer: Callable[..., jax.Array]) -> Callable[..., Any]:
    def step(*arrays: jax.Array) -> Any:
        value, pullback = jax.vjp(layer, *arrays)
        return value, pullback(value)

    return step


def _microseconds(step: Callable[[], Any]) -> float:
    return 1e6 * seconds_a_call(step, jax.block_until_ready, 5, 0.02)


def _beside_lax(function: Callable[..., Any], *arrays: jax.Array) -> tuple[float, float]:
    """Microseconds without and with install(). Raises if the results differ."""
    times, results = [], []
    for scope in (contextlib.nullcontext, jco.install):
        with scope():
            step = functools.partial(jax.jit(function).lower(*arrays).compile(), *arrays)
        results.append(np.asarray(jax.tree.leaves(step())[0], "float64"))
        times.append(_microseconds(step))
    np.testing.assert_allclose(results[1], results[0], atol=1e-4 * np.abs(results[0]).max())
    return times[0], times[1]


def _wide_windows() -> Iterator[Row]:
    for name, identity, combine in (("maximum", -np.inf, lax.max), ("minimum", np.inf, lax.min)):
        rolling = functools.partial(
            lax.reduce_window,
            init_value=identity,
            computation=combine,
            window_dimensions=(3600,),
            window_strides=(1,),
            padding="VALID",
        )
        with jax.enable_x64(True):
            theirs, ours = _beside_lax(rolling, _random((15_600_000,), "float64"))
        figure = f"{ours:.0f} us, {theirs / ours:.0f}x lax"
        yield f"rolling {name} of 3,600", figure, "20x lax", theirs >= 20 * ours

    def pool(x: jax.Array) -> jax.Array:
        return lax.reduce_window(x, -np.inf, lax.max, (1, 13, 13, 1), (1, 1, 1, 1), "SAME")

    geometry: Any = {"window": [13, 13], "stride": [1, 1], "padding": [[6, 6], [6, 6]]}
    floor = Workload("", "", "max_pool", "bfloat16", "", 32, [19, 19], 512, **geometry).floor_us
    theirs, ours = _beside_lax(_with_gradients(pool), _random((32, 19, 19, 512), "bfloat16"))
    figure = f"{ours:.0f} us, {ours / floor:.1f}x the floor, {theirs / ours:.0f}x lax"
    yield "13x13 max pool, with gradient", figure, "12x the floor", ours <= 12 * floor


def _long_filter() -> Iterator[Row]:
    arrays, times, results = [_random((n,), "float32") for n in (288_000, 192_000)], [], []
    for is_allowed in (False, True):
        with jco.install(), jco.options(allow_inexact=is_allowed):
            step = functools.partial(jax.jit(jnp.convolve).lower(*arrays).compile(), *arrays)
        results.append(np.asarray(step()))
        times.append(_microseconds(step))
    np.testing.assert_allclose(results[1], results[0], atol=1e-4 * np.abs(results[0]).max())
    figure = f"{times[1]:.0f} us, and {times[0]:.0f} without"
    yield "192,000 taps with allow_inexact", figure, "faster", times[1] < times[0]


def _every_tile_in_tf32() -> Iterator[Row]:
    """Every other channel is so small that no scale fits a tile into f16."""

    def step(x: jax.Array, w: jax.Array) -> Any:
        layer = functools.partial(jco.nn.conv, padding=1, channels_last=True)
        y, pullback = jax.vjp(layer, x, w)
        return y, pullback(x)

    for shape in ((512, 32, 32, 64), (2048, 9, 9, 128), (128, 32, 32, 256)):
        x = _random(shape, "float32") * np.resize(np.float32([1, 1e-15]), shape[-1])
        w, times = _random((shape[-1], shape[-1], 3, 3), "float32"), []
        for route in ("auto", "cudnn"):
            with jco.options(route=route):
                call = functools.partial(jax.jit(step).lower(x, w).compile(), x, w)
            times.append(_microseconds(call))
        ratio, name = times[0] / times[1], f"every tile in TF32, {shape[-1]} channels"
        figure = f"{times[0]:.0f} us, {ratio:.2f}x cuDNN's time"
        yield name, figure, f"{_MOST_IN_TF32}x", ratio <= _MOST_IN_TF32


def _first_call(name: str, layer: Callable[..., jax.Array], *arrays: Any) -> Row:
    jax.block_until_ready(arrays)
    start = time.perf_counter()
    with jco.install():
        jax.block_until_ready(jax.jit(_with_gradients(layer))(*arrays))
    seconds, most = time.perf_counter() - start, _MOST_SECONDS_A_PASS
    return f"first call, {name}", f"{seconds:.1f} s for three passes", f"{most} s", seconds <= most


def _first_calls() -> Iterator[Row]:
    def conv(*geometry: Any) -> Callable[..., jax.Array]:
        return lambda x, w: jco.conv_general_dilated(x, w, *geometry)

    padding, numbers = ((1, 2), (3, 4), (128, 1)), ("CDHWN", "IWHDO", "CDHWN")
    both = conv((1, 2, 2), padding, (1, 1, 3), (1, 1, 64), numbers)
    shapes = (1, 13, 1, 13, 1), (1, 3, 3, 1, 24)
    yield _first_call("both dilations", both, *(_random(shape, "bfloat16") for shape in shapes))
    x, w = _random((2, 32, 1000), "float16"), _random((2, 32, 3), "float16")
    yield _first_call("rhs_dilation 33", conv((1,), "SAME", None, (33,)), x, w)
    yield _first_call("lhs_dilation 33", conv((1,), [(2, 2)], (33,)), x, w)

    x, w = _random((1, 12288, 16384), "bfloat16"), _random((12288, 1, 4), "bfloat16")
    yield _first_call("12,288 groups", conv((1,), "VALID", None, None, None, 12288), x, w)
    causal: Any = flax.linen.Conv(4096, (4,), padding="CAUSAL", feature_group_count=4096)
    sizes = {"kernel": (4, 1, 4096), "bias": (4096,)}
    params = {"params": {name: _random(shape, "bfloat16") for name, shape in sizes.items()}}
    x = _random((8, 4096, 4096), "bfloat16")
    yield _first_call(
        "Flax's causal layer", lambda p, x: jax.nn.silu(causal.apply(p, x)), params, x
    )


def _fragmented_pool() -> Iterator[Row]:
    x, w = _random((64, 64, 64, 48), "bfloat16"), _random((48, 48, 3, 3), "bfloat16")
    stats = jax.devices()[0].memory_stats()
    count = (stats["bytes_limit"] - stats["bytes_in_use"]) // _HOLE - 2
    held = jax.block_until_ready([jnp.zeros(_HOLE, "uint8") for _ in range(count)])[::2]
    layer = functools.partial(jco.nn.conv, padding=1, channels_last=True)
    yield _first_call("free memory in holes of 64 MiB", layer, x, w)
    del held


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    if jax.default_backend() != "gpu":
        sys.exit("this benchmark needs an NVIDIA GPU")
    jco.configure(cache_dir=None)
    cases = (_wide_windows, _long_filter, _every_tile_in_tf32, _first_calls, _fragmented_pool)
    rows = [(*row, "met" if met else "MISSED") for case in cases for *row, met in case()]
    print(tabulate(rows, ["case", "measured", "target", ""], "pipe"))


if __name__ == "__main__":
    main()
