"""Trains wide f32 classifiers to the end, with and without install().

They tell which photograph a crop is from. As they learn that, their gradients spread.
"""

import argparse
import contextlib
import math
import sys
import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from skimage import data
from tabulate import tabulate

import jax_cudnn_ops as jco

_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry")
_SIDE, _CROP, _BATCH, _WIDTH, _LAYERS, _STEPS_A_CALL = 288, 32, 64, 128, 3, 100
# A tile of the usual size, and the widest range and least value that the kernels scale into f16.
_TILE, _WIDEST_RANGE, _LEAST_VALUE = (256, 64), 2.0**30, 2.0**-71
_MOST_SLOWDOWN, _MOST_EXTRA_LOSS = 1.1, 0.02  # The second is a share of the first loss.


class Classifier(nn.Module):
    has_norms: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in range(1 + _LAYERS):
            self.sow("intermediates", f"input_{layer}", x)
            x = self.perturb(f"output_{layer}", nn.Conv(_WIDTH, (3, 3))(x))
            x = nn.relu(nn.BatchNorm(False)(x) if self.has_norms else x)
        return nn.Dense(len(_PHOTOS))(x.mean((1, 2)))


def _batch(photos: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    places = jax.random.randint(key, (_BATCH, 3), 0, np.array([len(photos), *[_SIDE - _CROP] * 2]))
    crop = jax.vmap(lambda at: lax.dynamic_slice(photos, (*at, 0), (1, _CROP, _CROP, 3))[0])
    return crop(places), places[:, 0]


def _loss(model: Classifier, variables: Any, x: jax.Array, labels: jax.Array) -> Any:
    collections = ["batch_stats", *["intermediates"] * ("perturbations" in variables)]
    logits, state = model.apply(variables, x, mutable=collections)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state


def _unfit_share(tensors: list[jax.Array]) -> jax.Array:
    """Of the tiles, how many no scale fits into f16."""
    # The kernels' tiles run on from one sample into the next, whose scale may be another.
    rows = jnp.roll(abs(jnp.stack(tensors)).reshape(-1, _WIDTH), _TILE[0] // 2, 0)
    tiles = rows.reshape(-1, _TILE[0], _WIDTH // _TILE[1], _TILE[1])
    least = jnp.where(tiles > 0, tiles, jnp.inf).min((1, 3))
    return jnp.mean(jnp.maximum(tiles.max((1, 3)) / _WIDEST_RANGE, _LEAST_VALUE) > least)


def _unfit_shares(model: Classifier, variables: Any, batch: Any) -> list[jax.Array]:
    """Of the wide layers' inputs, and of their outputs' gradients."""
    zeros = {f"output_{n}": jnp.zeros((_BATCH, _CROP, _CROP, _WIDTH)) for n in range(1 + _LAYERS)}
    gradients, state = jax.grad(
        lambda zeros: _loss(model, variables | {"perturbations": zeros}, *batch), has_aux=True
    )(zeros)
    inputs = [state["intermediates"][f"input_{n + 1}"][0] for n in range(_LAYERS)]
    outputs = [gradients[f"output_{n + 1}"] for n in range(_LAYERS)]
    return [_unfit_share(inputs), _unfit_share(outputs)]


def train(model: Classifier, photos: jax.Array, steps: int, is_ours: bool) -> dict[str, Any]:
    optimiser = optax.adam(optax.cosine_decay_schedule(1e-3, steps))
    like = jax.eval_shape(model.init, jax.random.key(0), photos[:1, :_CROP, :_CROP])
    rng = np.random.default_rng(0)

    def initial(path: Any, leaf: Any) -> np.ndarray:
        if leaf.ndim == 1:
            return np.full(leaf.shape, path[-1].key in ("scale", "var"), "float32")
        return np.float32(rng.normal(0, math.sqrt(2 * leaf.shape[-1] / leaf.size), leaf.shape))

    kept = {name: like[name] for name in ("params", "batch_stats") if name in like}
    state = jax.tree.map_with_path(initial, kept)
    params = state.pop("params")

    def step(carry: Any, number: jax.Array) -> Any:
        params, moments = carry
        batch = _batch(photos, jax.random.key(number))
        (loss, _), gradients = jax.value_and_grad(
            lambda params: _loss(model, state | {"params": params}, *batch), has_aux=True
        )(params)
        updates, moments = optimiser.update(gradients, moments)
        return (optax.apply_updates(params, updates), moments), loss

    carry, numbers = (params, jax.jit(optimiser.init)(params)), np.arange(steps, dtype="int32")
    losses, seconds = [], []
    with jco.install() if is_ours else contextlib.nullcontext():
        lowered = jax.jit(lambda *a: lax.scan(step, *a)).lower(carry, numbers[:_STEPS_A_CALL])
        run = lowered.compile()
    for some in numbers.reshape(-1, _STEPS_A_CALL):
        start = time.perf_counter()
        carry, loss = jax.block_until_ready(run(carry, some))
        seconds.append(time.perf_counter() - start)
        losses.append(np.mean(np.asarray(loss)))
    # The first call also loads the program.
    first, last = (1e3 * seconds[at] / _STEPS_A_CALL for at in (1, -1))
    row: dict[str, Any] = {
        "first loss": losses[0],
        "middle": losses[len(losses) // 2],
        "last": losses[-1],
    }
    row |= {"first steps, ms": first, "last steps": last}
    if is_ours:
        measure = jax.jit(lambda v: _unfit_shares(model, v, _batch(photos, jax.random.key(steps))))
        inputs, gradients = measure(state | {"params": carry[0]})
        row |= {"wgmma calls": lowered.as_text().count('kernel = "wgmma')}
        row |= {"unfit inputs, %": 100 * inputs, "unfit gradients, %": 100 * gradients}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps
    if steps % _STEPS_A_CALL or steps < 2 * _STEPS_A_CALL:
        parser.error(f"--steps must be a multiple of {_STEPS_A_CALL}, from {2 * _STEPS_A_CALL}")
    stacked = np.stack([getattr(data, name)()[:_SIDE, :_SIDE] for name in _PHOTOS])
    photos, rows, misses = jnp.asarray(np.float32(stacked / 64 - 2)), [], []
    for name, has_norms in (("with norms", True), ("without norms", False)):
        ours, theirs = (train(Classifier(has_norms), photos, steps, each) for each in (True, False))
        rows += [{"model": name, **ours}, {"model": f"{name}, by lax", **theirs}]
        if not ours["last steps"] <= _MOST_SLOWDOWN * ours["first steps, ms"]:
            misses.append(f"{name}: the last steps are over a tenth slower than the first")
        if not ours["last"] <= theirs["last"] + _MOST_EXTRA_LOSS * theirs["first loss"]:
            misses.append(f"{name}: the loss does not follow lax's")
    print(tabulate(rows, "keys", "pipe", floatfmt=".3g", missingval="-"))
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
