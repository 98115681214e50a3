"""Shows whether memory stays level over many steps and many shapes. It needs an idle GPU."""

import argparse
import gc
import resource
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from tabulate import tabulate
from tqdm import trange

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

_READINGS = 10
# Over 10,000 steps, a leak of 300 bytes a step would exceed it.
_MOST_GROWTH_MIB = 2
# Shapes have levelled off if their last tenth costs at most this share of what the second did.
_LEVEL = 0.25


def memory_mib() -> list[float]:
    """What the host, JAX's pool and the whole GPU have in use."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = torch.cuda.mem_get_info()
    pool = jax.devices()[0].memory_stats()["bytes_in_use"]
    return [size / 2**20 for size in (pages * resource.getpagesize(), pool, total - free)]


def readings(work: Callable[[int], Any], count: int) -> np.ndarray:
    """The memory after each tenth of the work."""
    found: list[list[float]] = []
    for number in trange(count, leave=False, disable=None):
        jax.block_until_ready(work(number))
        if (number + 1) * _READINGS // count > len(found):
            found.append(memory_mib())
    return np.array(found)


def training(compiler_options: dict[str, Any]) -> Callable[[int], Any]:
    """Steps of a model that calls every family of handlers."""

    def loss(weights: Sequence[jax.Array], x: jax.Array) -> jax.Array:
        stem, depthwise, large, dense = (weight.astype(x.dtype) for weight in weights)
        x = nn.max_pool(nn.conv(x, stem, stride=2, padding=3, activation="relu"), 3, 2, 1)
        x = nn.conv(nn.conv(x, depthwise, padding=1, groups=32), large, padding=8, groups=32)
        x = nn.conv(nn.local_response_norm(x, 5), dense, padding=1)
        with jco.options(route="cudnn"):
            return -nn.log_softmax(nn.tanh(nn.avg_pool(x, 2)), 1)[:, 0].mean()

    def descend(weights: Sequence[jax.Array], x: jax.Array) -> Sequence[jax.Array]:
        return jax.tree.map(lambda w, dw: w - 1e-3 * dw, weights, jax.grad(loss)(weights, x))

    rng = np.random.default_rng(0)
    shapes = [(32, 3, 7, 7), (32, 1, 3, 3), (32, 1, 17, 17), (32, 32, 3, 3)]
    weights = jax.device_put([rng.standard_normal(shape, "float32") / 16 for shape in shapes])
    x = jnp.asarray(rng.standard_normal((8, 3, 128, 128)), "bfloat16")
    step = jax.jit(descend, donate_argnums=0, compiler_options=compiler_options)

    def work(_: int) -> Any:
        nonlocal weights
        weights = step(weights, x)
        return weights

    return work


def new_length(number: int) -> jax.Array:
    # In cuDNN's own layout, which leaves XLA no copies to compile.
    x, w = np.ones((1, 16 + number, 64), "float16"), np.ones((64, 3, 64), "float16")
    layout = ("NWC", "OWI", "NWC")
    with jco.options(selection="heuristic"):
        # Unlike jnp.asarray, device_put makes JAX keep no program of its own for the shape.
        lhs, rhs = jax.device_put((x, w))
        return jco.conv_general_dilated(lhs, rhs, (1,), "VALID", dimension_numbers=layout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="0 for none")
    parser.add_argument("--shapes", type=int, default=5_000, help="0 for none")
    arguments = parser.parse_args()
    if any(n and n < _READINGS for n in (arguments.steps, arguments.shapes)):
        parser.error(f"--steps and --shapes must be 0, or at least {_READINGS}")
    if jax.default_backend() != "gpu":
        sys.exit("this benchmark needs an NVIDIA GPU")
    jco.configure(cache_dir=None, strict=True)

    rows: list[list[Any]] = []
    # A replayed graph skips the handlers, so the steps also run without.
    modes = {"in CUDA graphs": {}, "launched one by one": {"xla_gpu_enable_command_buffer": ""}}
    for mode in modes if arguments.steps else ():
        found = readings(training(modes[mode]), arguments.steps)
        # The allocators hold a little more or less at any moment, but a leak raises the floor.
        growth = found[-3:].min(0) - found[:3].min(0)
        rows.append([f"{arguments.steps} steps {mode}", *growth, growth.max() <= _MOST_GROWTH_MIB])
    if arguments.shapes:
        second, *_, last = np.diff(readings(new_length, arguments.shapes), axis=0)
        rows.append([f"{arguments.shapes} lengths, second tenth", *second, None])
        rows.append(
            [f"{arguments.shapes} lengths, last tenth", *last, last[0] <= _LEVEL * second[0]]
        )
    verdicts = {True: "met", False: "MISSED", None: ""}
    headers = ["growth in MiB", "host", "JAX's pool", "GPU", ""]
    print(tabulate([[*row, verdicts[met]] for *row, met in rows], headers, "pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
