"""`optimize` raises on no legal program, and makes none slower by work that nobody asked for."""

import collections
import json
import re
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import jet

import jax_cudnn_ops as jco
from jax_cudnn_ops.fusion.patterns import row_norm

from support import NHWC, assert_close, cuda_text, fused, normal, python, with_gradients
from support.forcing import fusing_at_any_size

RNG = np.random.default_rng(0)
X, W = normal(RNG, (4, 32, 32, 16), "float32"), normal(RNG, (3, 3, 16, 16), "float32") / 12
B = normal(RNG, 16, "float32")


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, NHWC, precision="highest")


def norm(x, axes):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 0.1)


def assert_same(function, *arrays, around=lambda function: function):
    assert_close(*(jax.jit(around(each))(*arrays) for each in (jco.optimize(function), function)))


def reasons(function, *arrays):
    return " ".join(str(f.reason) for f in jco.explain(jco.optimize(function), *arrays).fusions)


def test_a_value_that_is_sown_and_dropped():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.GroupNorm(4)(x)
            self.sow("intermediates", "std", h.std())
            return nn.relu(h)

    parameters = Model().init(jax.random.key(0), X)
    assert fused(jco.optimize(Model().apply), parameters, X) == ["norm + relu"]
    assert_same(Model().apply, parameters, X)


def test_a_small_jit_of_which_one_result_is_dropped():
    def function(x):
        y = norm(x, (1, 2))
        return jax.nn.relu(y) + jax.jit(lambda a, b: (a * 2, b * 3))(x, y)[0]

    assert fused(jco.optimize(function), X) == ["norm + relu"]
    assert_same(function, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / jnp.linalg.norm(jnp.ones(1)),
        lambda x: norm(x, 3) * jnp.sum(jnp.square(jnp.full((1, 1), 2.0, x.dtype))),
        lambda x: jax.nn.relu(conv(jax.nn.elu(jnp.ones_like(x)), W) + 1j.imag),
    ],
)
def test_literals(function):
    with fusing_at_any_size():
        assert "cannot handle" not in reasons(function, X)
        assert_same(function, X)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_64_bit_types_that_are_enabled_inside(dtype):
    def function(x, b):
        with jax.enable_x64(True):
            wide = x.astype(dtype)
            return jnp.sin((norm(wide, 3) * b + wide).astype("float32"))

    with jax.enable_x64(False):
        assert_same(function, X, B)
        assert ("64-bit types" in reasons(function, X, B)) == (dtype == "float64")


@pytest.mark.parametrize("axes", [3, (0, 1, 2)])
def test_a_norm_can_be_transposed_in_its_weight(axes):
    def transposed(function):
        return lambda x, y: jax.linear_transpose(lambda w: function(x, w), B)(y)

    assert_same(lambda x, w: norm(x, axes) * w, X, np.sin(X), around=transposed)


def test_jet():
    def series(function):
        return lambda x: jet.jet(function, (x,), ((jnp.sin(x), jnp.cos(x)),))

    assert_same(lambda x: jnp.tanh(conv(x, W)), X, around=series)


@pytest.mark.parametrize("flag", ["JAX_REMAT3", "JAX_SCAN3", "JAX_CUSTOM_JVP3"])
def test_jaxs_coming_implementations(flag):
    program = """
        import json, jax, jax.numpy as jnp, numpy as np, jax_cudnn_ops as jco
        from support import NHWC, assert_close, fused
        from support.forcing import fusing_at_any_size

        def block(x, w):
            conv = lambda x: jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, NHWC)
            y = jax.nn.relu(conv(jnp.sin(jax.nn.silu(conv(x)))) + x)
            return y * jax.lax.rsqrt((y * y).mean((1, 2), keepdims=True) + 1)

        def loss(x, w):
            return jax.checkpoint(block)(x, w).sum() + block(x, w).sum()

        def looped(x, w):
            return jax.lax.scan(lambda x, _: (block(x, w), None), x, length=2)[0]

        x, w = np.sin(np.arange(288.0)).reshape(1, 6, 6, 8), np.cos(np.arange(64.0)).reshape(8, 8)
        x, w = np.float32(x), np.float32(w[None, None])
        with fusing_at_any_size():
            print(json.dumps([fused(jco.optimize(f), x, w) for f in (loss, looped)]))
            for f, around in ((loss, jax.grad), (looped, lambda f: f)):
                assert_close(*(jax.jit(around(g))(x, w) for g in (jco.optimize(f), f)))
    """
    block = ["norm", "convolution + silu + activation", "convolution + residual + relu"]
    assert json.loads(python(program, JAX_PLATFORMS="cpu", **{flag: 1})) == [2 * block, block]


def test_a_pattern_that_fails_leaves_its_equations_and_says_so():
    def function(x, w):
        return norm(conv(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), w), 3)

    with mock.patch.object(row_norm, "fuse", side_effect=KeyError("planted")):
        assert fused(jco.optimize(function), X, W) == ["zero padding + convolution"]
        assert re.search("cannot handle.*planted", reasons(function, X, W))
        assert_same(function, X, W)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_a_tensor_that_is_never_used_gets_no_call(wrap):
    @wrap
    def demodulated(w, styles):
        w = w * styles[:, None, None, :, None]
        factors = lax.rsqrt(jnp.square(w).sum((1, 2, 3), keepdims=True) + 1e-8)
        return jnp.sort(w * factors), factors

    factors = jco.optimize(lambda *arrays: demodulated(*arrays)[1])
    arrays = np.ones((3, 3, 32, 32), "float32"), np.ones((8, 32), "float32")
    assert fused(factors, *arrays) == []
    assert "@jax_cudnn_ops_" not in cuda_text(factors, *arrays)


def test_explain_counts_no_layer_that_the_step_drops():
    both = jco.optimize(lambda x: (norm(x, 3), jax.nn.relu(norm(x + 1, (1, 2)))))
    assert [f.pattern for f in jco.explain(lambda x: both(x)[0], X).fusions] == ["layer norm"]


def operations(text):
    return collections.Counter(re.findall(r"stablehlo\.(\w+)", text))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: conv(jax.image.resize(x, (4, 64, 64, 16), "nearest"), w),
        lambda x, w: conv(x.repeat(2, 1).repeat(2, 2), w),
        lambda x, w: jax.image.resize(x, (4, 64, 64, 16), "linear") * w.sum(),
    ],
)
def test_off_cuda_upsampling_is_lowered_as_it_was_written(function):
    ours, theirs = (with_gradients(each) for each in (jco.optimize(function), function))
    arrays = np.ones((4, 64, 64, 16), "float32"), X, W
    assert "upsampling" in fused(ours, *arrays)[0]
    texts = [jax.jit(f).trace(*arrays).lower(lowering_platforms=("cpu",)) for f in (ours, theirs)]
    counts = [operations(text.as_text()) for text in texts]
    for name in ("convolution", "dot_general", "scatter", "pad"):
        assert counts[0][name] == counts[1][name]
    assert "@jax_cudnn_ops_" in cuda_text(ours, *arrays)


@pytest.mark.parametrize("factor", [96, 128])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_long_repetition_before_a_convolution_stays(dtype, factor):
    def function(x, w):
        numbers = "NWC", "WIO", "NWC"
        return lax.conv_general_dilated(x.repeat(factor, 1), w, [1], "SAME", None, None, numbers)

    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in ((8, 64, 80), (3, 80, 128))]
    assert fused(jco.optimize(function), *arrays) == []
