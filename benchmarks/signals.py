"""Times JAX's own functions that lower to convolutions or windows, with and without install()."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import signal
from tabulate import tabulate

import jax_cudnn_ops as jco
from jax_cudnn_ops.diagnostics.wall_clock import seconds_a_call

_MOST_SLOWDOWN = 1.02
_TOLERANCE = 1e-4  # Of the largest result.
_BURSTS = 21
_SECONDS_A_BURST = 0.02

_directly = functools.partial(signal.convolve, mode="same", method="direct")
_patches = functools.partial(
    lax.conv_general_dilated_patches, filter_shape=(3, 3), window_strides=(1, 1), padding="SAME"
)
FUNCTIONS: dict[str, tuple[Callable[..., jax.Array], Sequence[tuple[int, ...]]]] = {
    "convolve, short": (jnp.convolve, [(1000,), (9,)]),
    "convolve, long": (jnp.convolve, [(2**22,), (255,)]),
    "convolve, equal lengths": (jnp.convolve, [(4096,), (4096,)]),
    "signal.convolve, small image": (_directly, [(64, 64), (3, 3)]),
    "signal.convolve, large image": (_directly, [(2048, 2048), (11, 11)]),
    "signal.convolve, volume": (_directly, [(128, 128, 128), (5, 5, 5)]),
    "patches": (_patches, [(32, 64, 56, 56)]),
    "cumsum": (functools.partial(jnp.cumsum, axis=1), [(1024, 4096)]),
}


def compared(name: str) -> list[Any]:
    """A row of the table. Raises if the results differ."""
    function, shapes = FUNCTIONS[name]
    rng = np.random.default_rng(0)
    arrays = jax.device_put([rng.standard_normal(shape, "float32") for shape in shapes])
    texts, steps = [], []
    for scope in (contextlib.nullcontext, jco.install):
        with scope():
            lowered = jax.jit(function).lower(*arrays)
        texts.append(lowered.as_text())
        steps.append(functools.partial(lowered.compile(), *arrays))
    results = [np.asarray(step()) for step in steps]
    # The short calls take what the host needs to dispatch them, which drifts. So they take turns.
    turns = [
        [seconds_a_call(step, jax.block_until_ready, 1, _SECONDS_A_BURST) for step in steps]
        for _ in range(_BURSTS)
    ]
    times = 1e6 * np.median(turns, axis=0)
    most = _TOLERANCE * np.abs(results[0]).max()
    np.testing.assert_allclose(results[1], results[0], rtol=0, atol=most, err_msg=name)
    if texts[0] == texts[1]:
        return [name, *times, "same program"]
    return [name, *times, "met" if times[1] <= _MOST_SLOWDOWN * times[0] else "MISSED"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if jax.default_backend() != "gpu":
        sys.exit("this benchmark needs an NVIDIA GPU")
    jco.configure(cache_dir=None)
    headers = ["f32", "lax, us", "with install()", "at most 2% slower"]
    print(tabulate([compared(name) for name in FUNCTIONS], headers, "pipe", floatfmt=".0f"))


if __name__ == "__main__":
    main()
