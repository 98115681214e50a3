"""Times resizes and upsampled layers under `optimize`, on both sides of where it takes them."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tabulate import tabulate

import jax_cudnn_ops as jco
from jax_cudnn_ops.core.problem import Sizes, spell
from jax_cudnn_ops.diagnostics.wall_clock import seconds_a_call

from benchmarks.command_line import chosen_cases
from benchmarks.gpu_time import Step, gpu_us

_LEAST_SPEED = 0.97  # Over lax's.


class Case(NamedTuple):
    method: str  # One of `jax.image.resize`'s, or "repeat".
    dtype: str
    shape: Sizes
    factors: Sizes
    features: int = 0  # Of a channels-last layer of 3 taps an axis that follows.
    has_gradients: bool = True
    platform: str = "gpu"

    @property
    def name(self) -> str:
        words = [self.method, self.dtype, spell(self.shape), f"by {spell(self.factors)}"]
        words += [f"to {self.features} features"] * bool(self.features)
        return " ".join(words + ["forward"] * (not self.has_gradients) + [f"on {self.platform}"])

    def layer(self, x: jax.Array, *w: jax.Array) -> jax.Array:
        if self.method == "repeat":
            x = functools.reduce(lambda x, n: x.repeat(self.factors[n], n), range(x.ndim), x)
        else:
            x = jax.image.resize(x, np.multiply(x.shape, self.factors).tolist(), self.method)
        if not w:
            return x
        spatial = "DHW"[5 - x.ndim :]
        numbers = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
        return lax.conv_general_dilated(x, w[0], [1] * len(spatial), "SAME", None, None, numbers)


CASES = [
    Case("linear", "float16", (2, 54, 192, 288), (1, 1, 4, 4)),
    Case("linear", "bfloat16", (8, 256, 1, 1), (1, 1, 128, 128)),
    Case("repeat", "bfloat16", (8, 64, 80), (1, 128, 1), 128),
    Case("repeat", "bfloat16", (8, 64, 80), (1, 96, 1), 128),
    Case("nearest", "float32", (4, 32, 32, 16), (1, 2, 2, 1), 16, platform="cpu"),
    *(
        case._replace(has_gradients=has_gradients)
        for has_gradients in (True, False)
        for case in (
            Case("linear", "bfloat16", (8, 16, 16, 256), (1, 4, 4, 1)),
            Case("linear", "float32", (16, 64, 32, 32), (1, 1, 4, 4)),
            Case("linear", "bfloat16", (8, 128, 128, 21), (1, 4, 4, 1)),
            Case("linear", "bfloat16", (64, 512, 4, 4), (1, 1, 2, 2)),
            Case("linear", "bfloat16", (8, 80, 64), (1, 1, 128)),
            Case("nearest", "float16", (4, 540, 960, 3), (1, 4, 4, 1)),
            Case("nearest", "bfloat16", (16, 64, 64, 64), (1, 1, 2, 2)),
            Case("nearest", "bfloat16", (8, 64, 64, 256), (1, 2, 2, 1), 256),
            Case("repeat", "float32", (16, 32, 32, 128), (1, 2, 2, 1), 128),
            Case("repeat", "float32", (16, 64, 64, 32), (1, 2, 2, 1), 3),
            Case("repeat", "float32", (8, 2048, 80), (1, 4, 1), 128),
        )
    ),
]


def _step(case: Case, decorator: Callable[..., Any]) -> Step:
    def step(cotangent: jax.Array, *arrays: jax.Array) -> Any:
        y, pullback = jax.vjp(decorator(case.layer), *arrays)
        return y, *(pullback(cotangent) if case.has_gradients else ())

    rng, dtype = np.random.default_rng(0), jnp.dtype(case.dtype)
    window = (*[3] * (len(case.shape) - 2), case.shape[-1], case.features)
    shapes = [case.shape, *[window] * bool(case.features)]
    result = jax.eval_shape(case.layer, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    drawn = [np.resize(rng.normal(size=10007).astype(dtype), s) for s in (result.shape, *shapes)]
    arrays = jax.device_put(drawn, jax.devices(case.platform)[0])
    return functools.partial(jax.jit(step).lower(*arrays).compile(), *arrays)


def _microseconds(case: Case, step: Step) -> float:
    if case.platform == "gpu":
        return gpu_us(step)
    return 1e6 * seconds_a_call(step, jax.block_until_ready, 9, 0.05)


def main() -> None:
    cases = chosen_cases(__doc__, CASES)
    with ThreadPoolExecutor() as pool:  # XLA takes seconds over each.
        plain = list(pool.map(lambda case: _step(case, lambda layer: layer), cases))
    rows = []
    for case, theirs in zip(cases, plain):
        ours = _step(case, jco.optimize)
        got, wanted = (np.float32(step()[0].ravel()[:10007]) for step in (ours, theirs))
        np.testing.assert_allclose(got, wanted, 0, 0.02 * np.abs(wanted).max())
        lax_us, our_us = _microseconds(case, theirs), _microseconds(case, ours)
        verdict = "MISSED" * (lax_us < _LEAST_SPEED * our_us)
        rows.append([case.name, lax_us, our_us, f"{lax_us / our_us:.2f}x", verdict])
    print(tabulate(rows, ["case", "lax, us", "optimize", "speed", ""], "pipe", floatfmt=".0f"))


if __name__ == "__main__":
    main()
