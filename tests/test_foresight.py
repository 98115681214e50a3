"""A gradient's kernels start to compile before the first pass is tuned."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fake_gpu import FakeGpu
from jax import lax
from support import cuda_text, with_gradients

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.primitives import core
from jax_cudnn_ops.tuning import foresight
from jax_cudnn_ops.tuning.choice import Choice

X = jnp.ones((4, 8, 8, 8), "bfloat16")


@pytest.fixture
def begun(monkeypatch, empty_cache):
    """Lowers a function, and gives the operations that were compiling at its first choice."""
    foresight._expected.clear()
    jax.clear_caches()
    fake, seen = FakeGpu(monkeypatch), []

    def choose(*_):
        seen.append({call.attributes["problem"].split()[0] for call in fake.compiled})
        return Choice("reference", "")

    def lowered(fn, *args):
        cuda_text(fn, *args)
        return seen[0]

    monkeypatch.setattr(core, "choose", choose)
    return lowered


def depthwise(x, w):
    return nn.conv(x, w, padding=1, groups=8, channels_last=True)


def stem_and_pool(x):
    x = lax.conv(x, jnp.ones((8, 8, 2, 2), x.dtype), (1, 1), "SAME")
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"conv_input_gradient", "conv_kernel_gradient"}),
        ({"selection": "heuristic"}, set()),
        ({"route": "cudnn"}, set()),
    ],
)
def test_a_convolutions_gradients(options, expected, begun):
    with jco.options(**options):
        assert begun(with_gradients(depthwise), X, X, jnp.ones((8, 1, 3, 3), X.dtype)) == expected


def test_a_maximums_gradient_under_install(begun):
    with jco.install():
        found = begun(with_gradients(stem_and_pool), X[..., :4, :4], X)
    assert found == {"max_pool_argmax", "max_pool_gradient"}


def test_nothing_for_inference(begun):
    def twice(x, w):
        return stem_and_pool(depthwise(stem_and_pool(x).repeat(2, 3), w))

    with jco.install():
        assert begun(twice, X, jnp.ones((8, 1, 3, 3), X.dtype)) == set()


def test_what_was_traced_with_symbolic_shapes_is_passed_over(begun):
    w = jnp.ones((8, 1, 3, 3), X.dtype)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 8"), X.dtype)
    jax.eval_shape(with_gradients(depthwise), x, x, w)
    assert foresight._expected
    assert begun(depthwise, X, w) == set()


def test_uninstall_ends_the_watch(begun):
    with jco.install():
        pass
    jax.eval_shape(with_gradients(stem_and_pool), X[..., :4, :4], X)
    assert not foresight._expected
