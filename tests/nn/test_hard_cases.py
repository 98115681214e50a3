"""Special values and awkward shapes in pooling, softmax, LRN and activations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax

from jax_cudnn_ops import nn

from support import FLOATS, assert_close, in_float64_on_cpu, normal, run, with_gradients

every_route = pytest.mark.parametrize("route", ["auto", "cudnn", "reference"])
every_float = pytest.mark.parametrize("dtype", FLOATS)


def pooled_with_gradient(x, route):
    pool = with_gradients(lambda x: nn.max_pool(x, 2))
    y, dx = run(
        pool,
        jnp.ones((1, 1, 1, 1), x.dtype),
        x[None, None],
        served=route != "reference",
        route=route,
    )
    return float(y.item()), dx[0, 0].astype("float64").tolist()


@pytest.mark.parametrize("route", ["auto", "reference"])
@every_float
def test_max_pool_of_negative_infinity(route, dtype):
    assert pooled_with_gradient(jnp.full((2, 2), -np.inf, dtype), route) == (
        -np.inf,
        [[1, 0], [0, 0]],
    )


@every_route
def test_max_pool_of_a_window_wholly_in_padding(route):
    pool = functools.partial(nn.max_pool, kernel_size=3, stride=1, padding=[(4, 4)])
    x, options = np.float32([[[1, 3, 2]]]), {"served": route == "auto", "route": route}
    y, dx = run(with_gradients(pool), np.ones((1, 1, 9), "float32"), x, **options)
    assert y.ravel().tolist() == [-np.inf, -np.inf, 1, 3, 3, 3, 2, -np.inf, -np.inf]
    assert dx.ravel().tolist() == [1, 3, 1]
    _, indices = run(functools.partial(pool, return_indices=True), x, **options)
    assert indices.ravel().tolist() == [-1, -1, 0, 1, 1, 1, 2, -1, -1]


@every_route
@every_float
def test_max_pool_ties_go_to_the_first(route, dtype):
    assert pooled_with_gradient(jnp.array([[0, 1], [1, 1]], dtype), route) == (1, [[0, 1], [0, 0]])


@every_route
@every_float
def test_max_pool_of_nan(route, dtype):
    y, dx = pooled_with_gradient(jnp.array([[0, np.nan], [2, 1]], dtype), route)
    assert np.isnan(y)
    assert dx == [[0, 1], [0, 0]]


@every_route
def test_uneven_average_pool(route):
    pool = functools.partial(nn.avg_pool, kernel_size=7, stride=3, padding=[(0, 3)], ceil_mode=True)
    y = run(
        pool, np.arange(1, 10, dtype="float32")[None, None], served=route == "auto", route=route
    )
    assert_close(y, np.array([[[4, 39 / 7, 4]]]))


@every_route
@every_float
def test_relu_keeps_nan(route, dtype):
    x = jnp.array([np.nan, -1, 0, 2, -np.inf, np.inf], dtype)
    y = run(nn.relu, x, served=route == "cudnn", route=route)
    np.testing.assert_array_equal(y.astype("float64"), [np.nan, 0, 0, 2, 0, np.inf])


@every_route
@every_float
# The heuristic choice is our kernel, where timing might prefer cuDNN.
@pytest.mark.parametrize(
    ("axis", "selection"), [(1, "autotune"), (1, "heuristic"), (2, "autotune")]
)
def test_masked_softmax(route, dtype, axis, selection):
    logits = np.array([[0, -np.inf, -1000, 0], [60000, 0, -np.inf, -1000]])
    expected = np.array([[0.5, 0, 0, 0.5], [1, 0, 0, 0]])
    logits, expected = (
        np.repeat(np.expand_dims(a, 3 - axis), 32, 3 - axis) for a in (logits, expected)
    )
    softmax, x = with_gradients(lambda x: nn.softmax(x, axis)), jnp.asarray(logits, dtype)
    y, dx = run(
        softmax,
        jnp.ones_like(x),
        x,
        served=route == "cudnn" or (route, axis) == ("auto", 1),
        route=route,
        selection=selection,
    )
    np.testing.assert_array_equal(y.astype("float64"), expected)
    np.testing.assert_array_equal(dx.astype("float64"), 0)


@every_route
@pytest.mark.parametrize(
    ("size", "beta", "k", "cudnn_takes_it"),
    [
        (2, 0.75, 1, True),
        (6, 0.75, 1, True),
        (17, 0.75, 1, False),
        (5, 0.75, 0, False),
        (5, 0, 1, False),
    ],
)
def test_lrn_conventions(route, size, beta, k, cudnn_takes_it):
    rng = np.random.default_rng(0)
    x, cotangent = normal(rng, (2, 24, 3, 3)), normal(rng, (2, 24, 3, 3))
    tensor = torch.tensor(x, requires_grad=True)
    y = F.local_response_norm(tensor, size, 0.3, beta, k)
    y.backward(torch.tensor(cotangent))
    lrn = with_gradients(lambda x: nn.local_response_norm(x, size, 0.3, beta, k))
    actual = run(lrn, cotangent, x, served=cudnn_takes_it and route != "reference", route=route)
    assert_close(actual, (y.detach().numpy(), tensor.grad.numpy()))


@every_route
def test_lrn_of_float16_values_whose_squares_overflow(route):
    x = np.full((1, 3, 2), 1000, "float16")
    y = run(lambda x: nn.local_response_norm(x, 3), x, served=route != "reference", route=route)
    assert_close(y, F.local_response_norm(torch.tensor(x).double(), 3).numpy())


@pytest.mark.parametrize("pool", [nn.max_pool, nn.avg_pool])
def test_a_window_larger_than_its_input_gives_nothing(pool):
    x = np.ones((2, 3, 4, 9))
    assert pool(x, (6, 3)).shape == (2, 3, 0, 3)
    np.testing.assert_array_equal(jax.grad(lambda x: pool(x, (6, 3)).sum())(x), np.zeros_like(x))
    assert pool(x[:0], 2).shape == (0, 3, 2, 4)


@pytest.mark.parametrize(
    ("shape", "window"), [((1, 1, 4, 2060), (3, 2049)), ((1, 2, 260, 259), (258, 257))]
)
def test_taps_wider_than_a_byte(shape, window):
    x = normal(np.random.default_rng(0), shape, "float32")
    expected = F.max_pool2d(torch.tensor(x), window, 1, return_indices=True)
    actual = run(lambda x: nn.max_pool(x, window, 1, return_indices=True), x)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.gpu
def test_huge_pooling_window():
    x = normal(np.random.default_rng(0), (1, 1, 32, 320001), "float32")
    pool = with_gradients(lambda x: nn.max_pool(x, (3, 2049), 1))
    y, dx = run(pool, np.ones((1, 1, 30, 317953), "float32"), x, selection="heuristic")
    corner = in_float64_on_cpu(
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 2049), (1,) * 4, "VALID"),
        x[..., -4:, -2100:],
    )
    np.testing.assert_array_equal(y[..., -2:, -52:], corner)
    assert dx.sum(dtype="float64") == y.size
    assert np.isin(x[dx > 0], y).all()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64"])
def test_max_pool_of_integers(dtype):
    limits = np.iinfo(dtype)
    x = np.array([[[limits.min, limits.min, limits.max - 1, limits.max, limits.min + 1]]], dtype)
    y, at = run(lambda x: nn.max_pool(x, 2, ceil_mode=True, return_indices=True), x)
    np.testing.assert_array_equal(y, x[..., [0, 3, 4]], strict=True)
    assert at.ravel().tolist() == [0, 3, 4]
    np.testing.assert_array_equal(
        run(lambda x: nn.adaptive_max_pool(x, 2), x), x[..., [2, 3]], strict=True
    )


@pytest.mark.parametrize(("window", "dtype"), [(2, "uint8"), (16, "uint8"), (17, "uint16")])
def test_max_pool_keeps_only_taps_for_its_gradient(window, dtype):
    y, pullback = jax.vjp(lambda x: nn.max_pool(x, window, 2), jnp.ones((2, 3, 40, 40), "float32"))
    assert [(kept.shape, kept.dtype.name) for kept in jax.tree.leaves(pullback)] == [
        (y.shape, dtype)
    ]


def test_unpool_lets_the_last_value_win_and_drops_stray_indices():
    unpooled = nn.max_unpool(np.float32([[[1, 2, 3, 4]]]), np.array([[[5, 5, -1, 8]]]), 2)
    assert unpooled.ravel().tolist() == [0, 0, 0, 0, 0, 2, 0, 0]
    assert not nn.max_unpool(np.float32([[[1, 2]]]), np.int64([[[2**32 + 1, 1 - 2**32]]]), 2).any()


def test_the_bias_gradient_is_summed_in_float32():
    x, w, bias = (
        jnp.ones((4, 1, 1024), "bfloat16"),
        jnp.ones((1, 1, 1), "bfloat16"),
        jnp.ones(1, "bfloat16"),
    )
    for layer in (nn.conv, nn.conv_transpose):
        _, pullback = jax.vjp(functools.partial(layer, x, w), bias)
        assert pullback(x)[0].item() == 4096


@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn", "complex64"])
def test_max_pool_takes_what_lax_takes(dtype):
    x = jnp.array([[[0, 0, 0, 1, 1, 0]]], dtype)
    y, at = nn.max_pool(x, 2, return_indices=True)
    assert (y.dtype, at.ravel().tolist()) == (x.dtype, [0, 3, 4])
    assert y.ravel().tolist() == nn.max_pool(x, 2).ravel().tolist() == [0, 1, 1]


@pytest.mark.parametrize("dtype", ["complex64", "int32", "int8"])
def test_convolutions_take_what_lax_takes(dtype):
    rng = np.random.default_rng(0)
    x, w, bias = (
        (rng.integers(-9, 9, s) * (1 + 2j if "complex" in dtype else 1)).astype(dtype)
        for s in ((2, 3, 7), (3, 3, 2), (3,))
    )
    with jax.default_device(jax.devices("cpu")[0]):
        expected = lax.conv(x, w, (1,), "VALID") + bias[:, None]
        transposed = lax.conv_transpose(x, w, (2,), "VALID", None, ("NCH", "OIH", "NCH"), True)
    np.testing.assert_array_equal(nn.conv(x, w, bias), expected, strict=True)
    np.testing.assert_array_equal(nn.conv_transpose(x, w, stride=2), transposed, strict=True)


def test_functions_of_complex_numbers():
    z = np.array([[[1 + 2j, -0.5j, 0.25, 1j]]])
    for ours, theirs in (
        (nn.tanh, jnp.tanh),
        (nn.sigmoid, jax.nn.sigmoid),
        (lambda z: nn.avg_pool(z, 1), lambda z: z),
    ):
        np.testing.assert_allclose(with_gradients(ours)(z, z), with_gradients(theirs)(z, z))
