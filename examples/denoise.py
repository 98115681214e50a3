"""Trains a small U-Net to denoise photographs, on this package's convolutions.

The model takes the module that convolves as an argument, so the same code also times lax.
"""

import argparse
import collections
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from skimage import data
from skimage.io import imsave

import jax_cudnn_ops as jco

Parameters = dict[str, tuple[jax.Array, jax.Array]]
NHWC = ("NHWC", "HWIO", "NHWC")
NOISE = 0.1
LEVELS = 3


def initial_parameters(width: int) -> Parameters:
    shapes = {"first": (3, 3, width), "last": (3, width, 3)}
    for level in range(LEVELS):
        narrow, wide = width << level, width << level + 1
        shapes[f"down{level}"] = (3, narrow, wide)
        shapes[f"mix{level}"] = (3, wide, wide)
        shapes[f"up{level}"] = (2, wide, narrow)
        shapes[f"merge{level}"] = (3, narrow, narrow)
    rng, parameters = np.random.default_rng(0), {}
    for name, (window, inputs, outputs) in shapes.items():
        scale = (0.1 if name == "last" else 1) / np.sqrt(window * window * inputs)
        kernel = rng.normal(0, scale, (window, window, inputs, outputs))
        parameters[name] = (
            jnp.asarray(kernel, "float32"),
            jnp.asarray(np.zeros(outputs), "float32"),
        )
    return parameters


def denoise(convolutions: Any, dtype: str, parameters: Parameters, noisy: jax.Array) -> jax.Array:
    """`convolutions` is `jax.lax` or `jax_cudnn_ops`."""

    def layer(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel, bias = (array.astype(dtype) for array in parameters[name])
        conv = (
            convolutions.conv_transpose
            if name.startswith("up")
            else convolutions.conv_general_dilated
        )
        return conv(x, kernel, (stride, stride), "SAME", dimension_numbers=NHWC) + bias

    x, skips = jax.nn.relu(layer("first", (noisy - 0.5).astype(dtype))), []
    for level in range(LEVELS):
        skips.append(x)
        x = jax.nn.relu(layer(f"mix{level}", jax.nn.relu(layer(f"down{level}", x, 2))))
    for level in reversed(range(LEVELS)):
        x = jax.nn.relu(layer(f"merge{level}", layer(f"up{level}", x, 2) + skips.pop()))
    return noisy - layer("last", x)


def training_step(model: Callable[..., jax.Array], optimiser: Any) -> Callable[..., Any]:
    @jax.jit
    def step(state: Any, crops: jax.Array, number: int) -> tuple[Any, jax.Array]:
        parameters, moments = state
        clean = crops.astype("float32") / 255
        noisy = clean + NOISE * jax.random.normal(jax.random.key(number), clean.shape, "float32")
        loss, gradients = jax.value_and_grad(lambda p: jnp.mean((model(p, noisy) - clean) ** 2))(
            parameters
        )
        updates, moments = optimiser.update(gradients, moments)
        return (optax.apply_updates(parameters, updates), moments), loss

    return step


def random_crops(batch: int, size: int) -> Iterator[np.ndarray]:
    photographs = [data.astronaut(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    rng = np.random.default_rng(0)

    def crop(photograph: np.ndarray) -> np.ndarray:
        top, left = (rng.integers(extent - size) for extent in photograph.shape[:2])
        return photograph[top : top + size, left : left + size]

    while True:
        yield np.stack([crop(photographs[i]) for i in rng.integers(len(photographs), size=batch)])


def time_step(step: Callable[..., Any], state: Any, crops: jax.Array) -> str:
    seconds = []
    for number in range(11):
        start = time.perf_counter()
        jax.block_until_ready(step(state, crops, number))
        seconds.append(time.perf_counter() - start)
    return f"{1000 * statistics.median(seconds[1:]):.2f} ms a step, first call {seconds[0]:.1f} s"


def save_comparison(model: Callable[..., jax.Array], parameters: Parameters, path: Path) -> None:
    clean = data.chelsea()[:296, :448] / 255  # Not among the training photographs.
    noisy = clean + np.random.default_rng(0).normal(0, NOISE, clean.shape)
    denoised = np.asarray(jax.jit(model)(parameters, noisy[None].astype("float32"))[0])
    before, after = (-10 * np.log10(np.mean((image - clean) ** 2)) for image in (noisy, denoised))
    picture = np.concatenate([noisy, denoised, clean], axis=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    imsave(path, (255 * picture.clip(0, 1)).round().astype("uint8"))
    print(f"PSNR on a new photograph: {before:.1f} dB before, {after:.1f} dB after")
    print(f"Saved noisy, denoised and clean to {path}")


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    batch, size, width, dtype = (16, 256, 32, "bfloat16") if on_gpu else (4, 48, 8, "float32")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500 if on_gpu else 200)
    parser.add_argument("--output", type=Path, default=Path("denoised.png"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    optimiser = optax.adam(optax.cosine_decay_schedule(1e-3 if on_gpu else 4e-3, arguments.steps))
    ours, theirs = (functools.partial(denoise, module, dtype) for module in (jco, lax))
    step, batches = training_step(ours, optimiser), random_crops(batch, size)
    parameters = initial_parameters(width)
    state, sample = (parameters, optimiser.init(parameters)), jnp.asarray(next(batches))

    print(f"{batch} crops of {size}x{size}, {dtype}, on {jax.devices()[0].device_kind}")
    our_time = time_step(step, state, sample)
    report = jco.explain(step, state, sample, 0)
    print(report, "\nRoutes:", dict(collections.Counter(row.route for row in report)))
    for number in range(arguments.steps):
        state, loss = step(state, jnp.asarray(next(batches)), number)
        if number % max(arguments.steps // 10, 1) == 0 or number == arguments.steps - 1:
            print(f"step {number:4}  loss {float(loss):.5f}")
    save_comparison(ours, state[0], arguments.output)
    print("jax_cudnn_ops:", our_time, flush=True)
    print("lax:          ", time_step(training_step(theirs, optimiser), state, sample))


if __name__ == "__main__":
    main()
