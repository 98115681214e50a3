"""`jax.image.resize` on our kernel gives JAX's numbers."""

import functools
import re

import jax
import numpy as np
import pytest

import jax_cudnn_ops as jco

from support import assert_close, crossed, cuda_text, installed, normal, on_handlers, with_gradients
from support.forcing import fusing_at_any_size

RNG = np.random.default_rng(0)
# Each with the shape before and after, and whether it antialiases.
SIZES = [
    ((2, 21, 9, 4), (2, 8, 23, 4), True),
    ((2, 3, 10, 25), (2, 3, 17, 9), False),
    ((13, 5, 7), (5, 5, 16), True),
]


def as_without(layer, x, run=on_handlers, decorator=jco.optimize):
    dy = normal(RNG, jax.eval_shape(layer, x).shape, x.dtype)
    with fusing_at_any_size():
        actual = run(with_gradients(decorator(layer)), dy, x)
    assert_close(actual, jax.jit(with_gradients(layer))(dy, x))


@pytest.mark.parametrize(("method", "sizes"), crossed(jax.image.ResizeMethod, SIZES))
def test_every_method_up_and_down(method, sizes):
    shape, resized, antialias = sizes
    resize = functools.partial(jax.image.resize, shape=resized, method=method, antialias=antialias)
    as_without(resize, normal(RNG, shape))


def test_under_install_and_vmap_at_another_precision(handlers):
    def resize(x):
        return jax.image.resize(x, (7, 12, 3), "bicubic", precision=jax.lax.Precision.DEFAULT)

    def run(step, *arrays):
        return installed(handlers, step, *arrays)

    as_without(jax.vmap(resize), normal(RNG, (2, 16, 5, 3)), run, lambda layer: layer)


@pytest.mark.parametrize(
    ("shape", "resized"),
    [((9, 14, 5), (36, 56, 5)), ((5, 9, 14), (5, 20, 3)), ((2, 6, 2), (3, 2, 2)), ((7,), (2,))],
)
def test_wherever_vmap_leaves_its_axis(shape, resized):
    resize = functools.partial(jax.image.resize, shape=resized, method="linear", antialias=False)
    as_without(jax.vmap(resize), normal(RNG, (2, *shape)))


def test_positions_are_rounded_as_jax_rounds_them():
    # No position lies just under a large power of two, where a CPU rounds it otherwise than a GPU.
    with jax.enable_x64(False):
        x = normal(RNG, (2, 3001), "float32")
        as_without(lambda x: jax.image.resize(x, (2, 1711), "linear", False), x)


def test_an_image_of_bytes():
    def resize(x):
        return jax.image.resize(x, (2, 100, 90, 3), "lanczos3")

    x = RNG.integers(0, 256, (2, 300, 200, 3), "uint8")
    assert_close(on_handlers(jco.optimize(resize), x), resize(x))


def test_nearest_takes_jaxs_inputs_or_is_left_to_it(handlers):
    # In the first, XLA's factor is 1.9999999, which moves every other output.
    for size, count, is_ours in ((82, 41, False), (64, 32, True), (50, 75, True), (97, 13, True)):
        resize = functools.partial(jax.image.resize, shape=(9, count), method="nearest")
        arrays, before = [normal(RNG, (9, n), "float32") for n in (count, size)], handlers()
        with fusing_at_any_size():
            actual = jax.jit(with_gradients(jco.optimize(resize)))(*arrays)
        assert_close(actual, with_gradients(resize)(*arrays))
        assert (handlers() > before) == is_ours


@pytest.mark.parametrize(
    ("shape", "resized", "is_ours"),
    [
        ((2, 54, 192, 288), (2, 54, 768, 1152), True),
        ((8, 256, 1, 1), (8, 256, 128, 128), True),
        ((1, 3, 2, 2), (1, 3, 1024, 1024), False),
        ((2, 3, 8, 8), (2, 3, 16, 16), False),
    ],
)
def test_a_resize_is_ours_only_where_that_is_faster(shape, resized, is_ours):
    def text(method):
        resize = jco.optimize(lambda x: jax.image.resize(x, resized, method))
        return cuda_text(resize, jax.ShapeDtypeStruct(shape, "bfloat16"))

    assert ("@jax_cudnn_ops_" in text("linear")) == is_ours
    assert not (is_ours and re.search("@jax_cudnn_ops_|gather", text("nearest")))
