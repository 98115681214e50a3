"""Trains a small U-Net to denoise photographs. It is plain JAX, but for one decorator."""

import argparse
import functools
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
LEVELS = 2
GROUPS = 4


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


def group_norm(x: jax.Array) -> jax.Array:
    groups = x.reshape(*x.shape[:3], GROUPS, -1)
    centered = groups - groups.mean((1, 2, 4), keepdims=True)
    variance = jnp.square(centered).mean((1, 2, 4), keepdims=True)
    return (centered * lax.rsqrt(variance + 1e-5)).reshape(x.shape)


def denoise(parameters: Parameters, noisy: jax.Array) -> jax.Array:
    def layer(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel, bias = parameters[name]
        conv: Any = lax.conv_transpose if name.startswith("up") else lax.conv_general_dilated
        with jax.named_scope(name):
            return conv(x, kernel, (stride, stride), "SAME", dimension_numbers=NHWC) + bias

    x, skips = jax.nn.silu(layer("first", noisy - 0.5)), []
    for level in range(LEVELS):
        skips.append(x)
        x = jax.nn.silu(group_norm(layer(f"down{level}", x, 2)))
        x = jax.nn.silu(layer(f"mix{level}", x))
    for level in reversed(range(LEVELS)):
        x = jax.nn.silu(layer(f"merge{level}", layer(f"up{level}", x, 2) + skips.pop()))
    return noisy - layer("last", x)


@jco.optimize
def loss(parameters: Parameters, noisy: jax.Array, clean: jax.Array) -> jax.Array:
    return jnp.mean((denoise(parameters, noisy) - clean) ** 2)


def training_step(optimiser: Any) -> Callable[..., Any]:
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, noisy: jax.Array, clean: jax.Array) -> tuple[Any, jax.Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(loss)(parameters, noisy, clean)
        updates, moments = optimiser.update(gradients, moments)
        return (optax.apply_updates(parameters, updates), moments), value

    return step


def random_crops(batch: int, size: int) -> Iterator[tuple[jax.Array, jax.Array]]:
    """With noise, and without."""
    photographs = [data.astronaut(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    rng = np.random.default_rng(0)

    def crop(photograph: np.ndarray) -> np.ndarray:
        top, left = (rng.integers(extent - size) for extent in photograph.shape[:2])
        return photograph[top : top + size, left : left + size]

    while True:
        crops = np.stack([crop(photographs[i]) for i in rng.integers(len(photographs), size=batch)])
        clean = crops / np.float32(255)
        yield jax.device_put((clean + NOISE * rng.standard_normal(clean.shape, "float32"), clean))


def save_comparison(parameters: Parameters, path: Path) -> None:
    clean = data.chelsea()[:296, :448] / 255  # Not among the training photographs.
    noisy = clean + np.random.default_rng(0).normal(0, NOISE, clean.shape)
    denoised = np.asarray(jax.jit(denoise)(parameters, noisy[None].astype("float32"))[0])
    before, after = (-10 * np.log10(np.mean((image - clean) ** 2)) for image in (noisy, denoised))
    picture = np.concatenate([noisy, denoised, clean], axis=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    imsave(path, (255 * picture.clip(0, 1)).round().astype("uint8"))
    print(f"PSNR on a new photograph: {before:.1f} dB before, {after:.1f} dB after")
    print(f"Saved noisy, denoised and clean to {path}")


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    batch, size, width = (16, 256, 16) if on_gpu else (4, 48, 8)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", type=Path, default=Path("denoised.png"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    optimiser = optax.adam(optax.cosine_decay_schedule(4e-3, arguments.steps))
    step, batches = training_step(optimiser), random_crops(batch, size)
    parameters = initial_parameters(width)
    state = parameters, optimiser.init(parameters)

    print(f"{batch} crops of {size}x{size}, on {jax.devices()[0].device_kind}")
    for number in range(arguments.steps):
        state, value = step(state, *next(batches))
        if number % max(arguments.steps // 10, 1) == 0 or number == arguments.steps - 1:
            print(f"step {number:4}  loss {float(value):.5f}")
    save_comparison(state[0], arguments.output)
    print("", jco.explain(step, state, *next(batches)), sep="\n", flush=True)
    print("", jco.compare(step, state, *next(batches)), sep="\n")


if __name__ == "__main__":
    main()
