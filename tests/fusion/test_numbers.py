"""A rewrite may reorder a sum. It may not bias a result, overflow, or drop a request."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

from support import NHWC, assert_close, cuda_text, fused, handlers, normal, on_handlers, run
from support.forcing import at_random, fusing_at_any_size

RNG = np.random.default_rng(0)
X, W = normal(RNG, (4, 32, 32, 16), "float32"), normal(RNG, (3, 3, 16, 16), "float32") / 12
LARGE = jax.ShapeDtypeStruct((17, 64, 64, 16), "float32")
LAPLACIAN = np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]])[..., None, None]


def conv(x, w, padding="SAME", **more):
    return lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=NHWC, **more)


def norm(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + eps)


def as_on_cuda(function, *arrays):
    with handlers():
        return jax.device_get(jax.jit(lambda *arrays: function(*arrays))(*arrays))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("scale", [lambda y: y / 6, lambda y: (y + 0) * 0.3], ids=["div", "mul"])
def test_a_scale_after_a_laplacian_leaves_a_flat_image_at_zero(scale, dtype):
    x, w = jnp.full((4, 64, 64, 1), 200, dtype), LAPLACIAN.astype(jnp.dtype(dtype))
    assert not as_on_cuda(jco.optimize(lambda x, w: scale(conv(x, w, "VALID"))), x, w).any()


def test_an_inference_batch_norm_adds_no_bias():
    def pooled(x, w, mean, variance):
        y = (conv(x, w).astype(mean.dtype) - mean) * lax.rsqrt(variance)
        return y.astype(x.dtype).mean((0, 1, 2), dtype=mean.dtype)

    x = (1 + normal(RNG, (4, 32, 32, 32)) / 2).astype(jnp.bfloat16)
    w = (normal(RNG, (1, 1, 32, 32)) / 6).astype(jnp.bfloat16)
    arrays = x, w, w.astype("float32").sum((0, 1, 2)), np.float32(RNG.uniform(0.2, 0.3, 32))
    exact = pooled(*(np.float64(array) for array in arrays))
    assert np.abs(as_on_cuda(jco.optimize(pooled), *arrays) - exact).max() < 5e-4


@pytest.mark.parametrize(
    ("bias", "dtype", "values"),
    [
        (lambda y, a, b: y - a - b, "bfloat16", (256, 0.75)),
        (lambda y, a: (y.astype(a.dtype) - a).astype(y.dtype), "float32", (256.75,)),
    ],
    ids=["two", "wider"],
)
def test_a_bias_is_not_rounded(bias, dtype, values):
    @jco.optimize
    def layer(x, w, *biases):
        return jax.nn.leaky_relu(bias(conv(x, w), *biases), 0.5)

    x, w = jnp.full((2, 8, 8, 8), 32, "bfloat16"), jnp.ones((1, 1, 8, 8), "bfloat16")
    with fusing_at_any_size():
        y = as_on_cuda(layer, x, w, *(jnp.full(8, value, dtype) for value in values))
    assert set(y.ravel().tolist()) == {-0.375}


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, t: conv(x, W) / t,
        lambda x, t: norm(x, (1, 2)) / t,
        lambda x, t: (norm(x, (0, 1, 2)) + 0.1) * (1 / t),
        lambda x, t: (norm(x.reshape(128, 512), 1) + 0.1) * (1 / t),
        lambda x, t: norm(x, (1, 2)) * (1 / t),
        lambda x, t: norm(x, 3) * (1e30 + t) * (1e30 + t) * (1e-30 + t),
    ],
    ids=["convolution", "division", "after an offset", "after a row's", "weight", "several"],
)
def test_a_temperature_of_zero_saturates_a_sigmoid(layer):
    def function(x, t):
        return jax.nn.sigmoid(layer(x, t))

    x = np.where(np.arange(32)[:, None] == 0, np.float32(0), X)  # Some rows are zeros.
    expected = jax.jit(function)(x, np.float32(0))
    actual = as_on_cuda(jco.optimize(function), x, np.float32(0))
    assert np.isfinite(expected).all()
    assert (actual != expected).mean() < 1e-3  # Rounding may change a sign.
    assert np.isfinite(actual).all()


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (lambda x, big: norm(x, (1, 2), 1e-30) * big, 0),
        (lambda x, big: big * x / jnp.sqrt((x * x).sum((1, 2), keepdims=True) + 1e-30), 0),
        (lambda x, big: jnp.sin(norm(x, (1, 2)) * (1 / big)) * big, 1e15),
    ],
    ids=["after", "before", "underflow"],
)
def test_a_norms_factor_and_weight_are_applied_in_turn(layer, size):
    arrays = X * np.float32(size), np.full(16, 1e25, "float32")
    assert fused(jco.optimize(layer), *arrays) in (["norm"], ["norm + activation"])
    expected = jax.jit(layer)(*arrays)
    np.testing.assert_allclose(as_on_cuda(jco.optimize(layer), *arrays), expected, 0, 1e-5)


@pytest.mark.parametrize("route", ["auto", "reference"])
@pytest.mark.parametrize("place", [0, 5])
def test_an_outlier_leaves_the_rest_of_its_row_precise(place, route):
    x = normal(RNG, (4, 4096), "float32")
    x[:, place] = 1e5
    y = run(lambda x: nn.layer_norm(x, 4096), x, served=route == "auto", route=route)
    np.testing.assert_allclose(y[:, 6:], norm(np.float64(x), 1)[:, 6:], 0, 5e-8)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.relu6])
def test_nan_stops_at_a_relus_derivative(activation):
    def loss(x, w):
        return jnp.square(activation(conv(x, w) + x)).sum()

    x = X[:2, :8, :8].copy()
    x[0, 5, 5, 0] = np.nan
    with fusing_at_any_size():
        assert "relu" in fused(jco.optimize(loss), x, W)[0]
        actual = as_on_cuda(jax.grad(jco.optimize(loss)), x, W)
    assert np.isfinite(actual).all()


def test_an_upsampled_image_may_be_its_own_filter():
    def loss(x):
        return conv(x.repeat(2, 1).repeat(2, 2), x).sum()

    x = normal(RNG, (3, 3, 3, 3))
    with fusing_at_any_size():
        assert_close(as_on_cuda(jax.grad(jco.optimize(loss)), x), jax.grad(loss)(x))


@pytest.mark.parametrize("eps", [1e-24, 1e-36])
@pytest.mark.parametrize("place", ["under vmap", "alone"])
def test_the_gradient_of_a_row_of_zeros(place, eps):
    def loss(x):
        return jnp.sin(x / jnp.sqrt((x * x).sum(-1, keepdims=True) + np.float32(eps))).sum()

    def gradient(loss):
        return jax.vmap(jax.grad(loss)) if place == "under vmap" else jax.grad(loss)

    x = normal(RNG, (1, 256, 512), "float32") * (np.arange(256) < 200)[:, None]
    actual = as_on_cuda(gradient(jco.optimize(loss)), x)
    np.testing.assert_allclose(actual[0, 200:], eps**-0.5, 1e-5)
    assert_close(actual[0, :200], jax.jit(gradient(loss))(x)[0, :200])


@pytest.mark.parametrize(("value", "dtype"), [(60000, "float16"), (1e10, "bfloat16"), (1e15, "f4")])
@pytest.mark.parametrize("length", [30, 7])
def test_a_flat_row_is_normalised_to_zero(length, value, dtype):
    x = jnp.full((5, length), value, dtype)
    assert not run(lambda x: nn.layer_norm(x, length, eps=1e-12), x).any()
    with jco.options(route="reference"):
        assert not nn.layer_norm(x, length, eps=1e-12).any()
    assert not run(lambda x: nn.group_norm(x[None], 1, eps=1e-12), x).any()


@pytest.mark.parametrize("length", [2_500_000, 699_050])
def test_a_long_nearest_resize_keeps_jaxs_positions(length):
    def resize(x):
        return jax.image.resize(x, (3 * length,), "nearest")

    x = np.arange(length, dtype="float32")
    np.testing.assert_array_equal(as_on_cuda(jco.optimize(resize), x), as_on_cuda(resize, x))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_an_axis_that_keeps_its_size_is_copied(mode):
    x = np.float32([[[[1, 2]]]])
    assert nn.interpolate(x, scale_factor=1.3, mode=mode).tolist() == x.tolist()
    assert nn.interpolate(x, scale_factor=(2, 1.45), mode=mode).tolist() == [[[[1, 2], [1, 2]]]]


@pytest.mark.parametrize("preferred", ["float32", None])
def test_the_taps_after_upsampling_are_not_summed_in_16_bits(preferred):
    def layer(x, w):
        return conv(x.repeat(2, 1).repeat(2, 2), w, "VALID", preferred_element_type=preferred)

    w = np.array([[1, 2**-9, -1], [0, -(2**-9), 0], [0, 0, 0]])[..., None, None]
    arrays = jnp.full((8, 64, 64, 1), 200, "bfloat16"), w.astype(jnp.bfloat16)
    assert not as_on_cuda(jco.optimize(layer), *arrays).any()
    assert "bias the result" in repr(jco.explain(jco.optimize(layer), *arrays))


@pytest.mark.parametrize("layer", [jco.conv_general_dilated, jco.optimize(conv), nn.conv])
def test_nvidias_switch_turns_tf32_off(layer, monkeypatch):
    def step(x, w):
        if layer is nn.conv:
            return layer(x, w.T, channels_last=True)
        more = ((1, 1), "SAME", None, None, NHWC) * (layer is jco.conv_general_dilated)
        return layer(x, w, *more)

    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    report = jco.explain(step, LARGE, W)
    assert not any(row.problem.uses_tf32 for row in report)
    assert "tensor_core" not in {row.route for row in report.preview or report}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, accuracy: lax.tanh(conv(x, W), accuracy=accuracy),
        lambda x, accuracy: lax.tanh(norm(x, 3), accuracy=accuracy),
        lambda x, accuracy: x * lax.rsqrt((x * x).mean(3, keepdims=True) + 1, accuracy=accuracy),
    ],
)
def test_a_request_for_accuracy_stays(function):
    exact = jco.optimize(functools.partial(function, accuracy=lax.AccuracyMode.HIGHEST))
    assert "HIGHEST" in cuda_text(exact, LARGE)
    assert fused(jco.optimize(functools.partial(function, accuracy=None)), LARGE)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (jco.optimize(conv), "conv_general_dilated"),
        (jco.optimize(lambda x, w: conv(x.repeat(2, 1).repeat(2, 2), w)), "conv_general_dilated"),
        (jco.optimize(lambda x, w: norm(x, 3)), "layer_norm"),
        (lambda x, w: nn.conv(x, w.T, activation="relu", channels_last=True), "conv"),
    ],
)
def test_checkify_sees_a_nan_that_our_calls_make(function, name):
    checked = jax.jit(checkify.checkify(function, checkify.float_checks))
    assert f"nan generated by primitive: {name}" in checked(X + np.inf, 0 * W)[0].get()
    assert checked(X, W)[0].get() is None


@pytest.mark.parametrize("before", [conv, lambda x, w: norm(x, 3)])
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (lambda y: jnp.tanh(1 / jnp.maximum(y, 0)), "division by zero"),
        (lambda y: jnp.where(y > 0, jnp.sqrt(y), 0), "nan generated by primitive: sqrt"),
        (jax.nn.silu, None),
    ],
)
def test_checkify_sees_inside_a_fused_expression(expression, message, before):
    def loss(x, w):
        return expression(before(x, w)).sum()

    with fusing_at_any_size():
        assert not re.search(
            r"= (tanh|sqrt|logistic)", str(jax.make_jaxpr(jco.optimize(loss))(X, W))
        )
        for step in (jco.optimize(loss), jax.value_and_grad(jco.optimize(loss))):
            found = jax.jit(checkify.checkify(step, checkify.float_checks))(X, W)[0].get()
            assert message in found if message else found is None


@pytest.mark.parametrize("selection", ["autotune", "heuristic"])
@pytest.mark.parametrize("route", ["auto", "cudnn"])
@pytest.mark.parametrize("width", [1, 4, 16])
def test_a_nan_stays_in_its_sample_and_its_group(width, route, selection):
    def step(x, w):
        y, pullback = jax.vjp(lambda *a: nn.conv(*a, None, 1, 1, 1, 8, channels_last=True), x, w)
        return y, *pullback(y)

    x, w = (np.ones(s, jnp.bfloat16) for s in ((2, 8, 8, 8 * width), (8 * width, width, 3, 3)))
    x[0, ..., :width] = np.nan
    with at_random(RNG):
        y, dx, dw = run(step, x, w, route=route, selection=selection)
    for array, expected in ((y, x), (dx, x), (dw.T, x[0, 0, 0])):
        assert (np.isnan(array) == np.isnan(expected)).all()


def test_a_nan_stays_in_its_member_of_a_vmap():
    def model(x, w):
        return norm(jax.nn.silu(conv(x, w)), (0, 1, 2)).var()

    x, w = np.stack([X[:1, :8, :8]] * 3), np.stack([W] * 3)
    x[1, 0, 0, 0, 0] = np.nan
    with fusing_at_any_size():
        results = on_handlers(jax.vmap(jax.value_and_grad(jco.optimize(model), (0, 1))), x, w)
    for array in jax.tree.leaves(results):
        assert np.isnan(array.reshape(3, -1)).any(1).tolist() == [False, True, False]
