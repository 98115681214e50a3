"""`interpolate`, beyond the random cases of the differential run."""

import functools

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.test_util import check_grads

from jax_cudnn_ops import nn
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.ops import primitive
from jax_cudnn_ops.ops.interpolation.routes import kernel
from jax_cudnn_ops.tuning.choice import Choice

from support import assert_close, normal, run, with_gradients
from support.cases import by_torch, to_last

RNG = np.random.default_rng(0)
X = normal(RNG, (2, 6, 5, 6))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_the_filters_are_pytorchs(mode, antialias, align_corners):
    for how in ({"size": (1, 13)}, {"size": [11, 2]}, {"scale_factor": (1.1, 0.4)}):
        arguments = {"mode": mode, "antialias": antialias, "align_corners": align_corners, **how}
        with jax.numpy_rank_promotion("raise"):
            actual = np.asarray(nn.interpolate(X, **arguments))
        assert_close(actual, F.interpolate(torch.tensor(X), **arguments).numpy())


@pytest.mark.parametrize(
    ("shape", "size", "mode", "channels_last", "dtype"),
    [
        ((2, 3, 3, 2), (70, 132), "bicubic", False, "float16"),  # Its gradient has teams.
        ((3, 2, 9, 7, 12), (4, 7, 20), "area", True, "float32"),  # It copies the middle axis.
        ((5, 1, 3, 8, 4), (5, 3, 6), "trilinear", False, "float64"),
    ],
)
def test_every_order_of_passes_and_size_of_round(
    shape, size, mode, channels_last, dtype, monkeypatch
):
    def choose(problem, *_):
        tabulated = kernel.with_tables(problem).problem
        offered = kernel.ROUTE.propose(tabulated, Options(), None)
        whole = offered[0]["scalars"][0]
        ways = [*offered[::-1], {**offered[0], "scalars": [whole, 2]}]
        ways.append({**offered[0], "PASSES": [0, 0, 0]})
        return Choice("kernel", "forced", ["with_tables"], ways[-turn])

    x = to_last(normal(RNG, shape, dtype), channels_last)
    layer = functools.partial(nn.interpolate, size=size, mode=mode, channels_last=channels_last)
    dy = normal(RNG, jax.eval_shape(layer, x).shape, dtype)
    exact = by_torch(lambda x: F.interpolate(x, size, mode=mode), [0] * channels_last)
    monkeypatch.setattr(primitive, "choose", choose)
    for turn in range(4):  # noqa: B007
        actual = run(with_gradients(layer), dy, x)
        assert_close(actual, exact(dy.astype(float), x.astype(float)))


def test_without_workspace_it_takes_one_pass():
    layer = functools.partial(nn.interpolate, size=(2, 3), mode="bicubic", antialias=True)
    x = normal(RNG, (1, 2, 20, 24))
    assert_close(run(layer, x, workspace_limit=0), run(layer, x, served=False, route="reference"))


def test_16_bits_are_rounded_once():
    x = normal(RNG, (1, 2, 64, 64), "bfloat16")
    arguments = {"size": (9, 9), "mode": "bicubic", "antialias": True}
    exact = F.interpolate(torch.tensor(x.astype(float)), **arguments).numpy()
    actual = run(functools.partial(nn.interpolate, **arguments), x)
    np.testing.assert_allclose(actual.astype(float), exact, 2**-8, 1e-6)


def test_an_infinity_stays_local_and_nothing_is_scattered():
    x = np.zeros((1, 1, 6), "float32")
    x[0, 0, 2] = np.inf
    layer = functools.partial(nn.interpolate, scale_factor=np.float32(2), mode="Linear")
    assert np.flatnonzero(run(layer, x)).tolist() == [3, 4, 5, 6]
    assert "scatter" not in jax.jit(jax.grad(lambda x: layer(x).sum())).lower(x).as_text()


def test_under_vmap_to_second_order():
    layer = functools.partial(nn.interpolate, size=(3, 8), mode="BICUBIC", antialias=np.True_)
    check_grads(jax.vmap(layer), (X[None],), 2)


def test_nearest_interpolation_of_labels():
    labels = RNG.integers(0, 255, (2, 1, 5, 7), "uint8")
    for mode in ("nearest", "nearest-exact"):
        expected = F.interpolate(torch.tensor(labels), [8, 3], mode=mode).numpy()
        np.testing.assert_array_equal(
            nn.interpolate(labels, [8, 3], mode=mode), expected, strict=True
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.interpolate(X), "either size or scale_factor"),
        (lambda: nn.interpolate(X[0], 4, mode="bicubic"), "mode must be one of"),
        (lambda: nn.interpolate(X, 4, align_corners=True), "align_corners is for the linear"),
        (lambda: nn.interpolate(X, 4, mode="area", antialias=True), "antialias is for the linear"),
        (lambda: nn.interpolate(X, 4, mode="bicubic", antialias="no"), "antialias takes a static"),
        (lambda: nn.interpolate(X.astype("int32"), 4, mode="area"), "x must be floating-point"),
        (lambda: nn.interpolate(X, scale_factor=0.1), "scale_factor must leave"),
    ],
)
def test_bad_arguments_are_named_with_the_shapes(call, message):
    with pytest.raises((ValueError, TypeError), match=rf"{message}.*x is \w+\[\d"):
        call()
