"""`grid_sample`, beyond the random cases of the differential run."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch.nn.functional as F
from jax.test_util import check_grads

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

from support import assert_close, crossed, cuda_text, normal, run, with_gradients
from support.cases import by_torch, to_last

RNG = np.random.default_rng(0)
X, GRID = normal(RNG, (2, 3, 5, 6)), RNG.uniform(-1.3, 1.3, (2, 4, 7, 2))
DY = normal(RNG, (2, 3, 4, 7))
PADDINGS = ("zeros", "border", "reflection")
WAYS = [*itertools.product(("bilinear", "nearest"), PADDINGS, (False, True))]


@pytest.mark.parametrize(
    ("way", "layout"), crossed(WAYS, [(2, False), (3, True), (3, False), (2, True), (2, False)])
)
def test_each_mode_is_pytorchs_at_kinks_and_ties_too(way, layout):
    rank, channels_last = layout
    x = to_last(normal(RNG, (2, 9, *(2, 4, 5)[-rank:])), channels_last)
    grid = RNG.integers(-28, 29, (2, *(3, 6, 17)[-rank:], rank)) / 8
    step = with_gradients(
        lambda *arrays: nn.grid_sample(*arrays, *way, channels_last=channels_last)
    )
    dy = to_last(normal(RNG, (2, 9, *grid.shape[1:-1])), channels_last)
    exact = by_torch(lambda *arrays: F.grid_sample(*arrays, *way), [0] * channels_last)(dy, x, grid)
    assert_close(run(step, dy, x, grid), exact)
    assert_close(run(step, dy, x, grid, served=False, route="reference"), exact)


@pytest.mark.parametrize("padding_mode", PADDINGS)
def test_wild_points_read_nothing_beyond_the_image(padding_mode):
    wild = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**33), 0], "float32")
    grid = np.stack(np.meshgrid(wild, wild), -1)[None]
    x, dy = np.float32(X[:1]), np.ones((1, 3, 8, 8), "float32")
    step = with_gradients(functools.partial(nn.grid_sample, padding_mode=padding_mode))
    y, dx, dgrid = actual = run(step, dy, x, grid)
    assert all(np.isfinite(each).all() for each in actual)
    assert_close(actual, run(step, dy, x, grid, served=False, route="reference"))
    assert not dgrid[0, :3, :3].any()
    if padding_mode == "zeros":
        assert np.flatnonzero(y[0, 0]).tolist() == [63]
    else:
        np.testing.assert_array_equal(y[0, :, 0, 0], x[0, :, 0, 0])
    assert dx.sum() == pytest.approx(3 if padding_mode == "zeros" else 3 * 64)


def test_an_infinity_reaches_only_the_points_beside_it():
    x, dy, grid = np.float32(X), np.float32(DY), np.float32(GRID)
    x[:, :, 0, 0], dy[:, :, 0, 0], grid[:, 0, 0] = np.inf, np.inf, -5
    exact = by_torch(functools.partial(F.grid_sample, align_corners=False))(DY, X, np.float64(grid))
    is_far = (grid > -0.35).any(-1) | (grid == -5).all(-1)
    for route in ("auto", "reference"):
        y, dx, dgrid = run(
            with_gradients(nn.grid_sample), dy, x, grid, served=route == "auto", route=route
        )
        assert_close(
            [y[:, 0][is_far], dx, dgrid[is_far]],
            [exact[0][:, 0][is_far], exact[1], exact[2][is_far]],
        )


@pytest.mark.parametrize(
    ("shape", "limit"),
    [((2, 1, 3, 4, 5), 2**20), ((3, 3, 4, 5), 500), ((3, 3, 4, 5), 0), ((3, 32, 4, 5), 6000)],
)
def test_the_images_gradient_in_any_workspace(shape, limit):
    x, rank = normal(RNG, shape, "float32"), len(shape) - 2
    grid = np.float32(RNG.integers(-12, 13, (len(x), *[6] * rank, rank)) / 8)
    dy = normal(RNG, (*shape[:2], *grid.shape[1:-1]), "float32")
    exact = by_torch(functools.partial(F.grid_sample, align_corners=False))
    actual = run(with_gradients(nn.grid_sample), dy, x, grid, workspace_limit=limit)
    assert_close(actual, exact(*map(np.float64, (dy, x, grid))))


def test_a_large_batchs_sums_are_taken_in_rounds_that_fit_the_l2_cache():
    x, grid = (jax.ShapeDtypeStruct(s, "float32") for s in ((9, 3, 448, 1024), (9, 448, 1024, 2)))
    text = cuda_text(jax.grad(lambda x, grid: nn.grid_sample(x, grid).sum()), x, grid)
    assert 10 * 2**20 < max(map(int, re.findall(r"workspace = (\d+)", text))) <= 30 * 2**20


def test_a_16_bit_image_keeps_its_grids_positions_and_sums_in_f32():
    x, grid = (
        normal(RNG, (1, 2, 3, 900), "bfloat16"),
        np.float32(RNG.uniform(-1, 1, (1, 60, 50, 2))),
    )
    grid[:, 10:] = 0  # So many ones would stop a 16-bit sum at 256.
    dy = np.ones((1, 2, 60, 50), x.dtype)
    actual = run(with_gradients(nn.grid_sample), dy, x, grid)
    assert [each.dtype.name for each in actual] == ["bfloat16", "bfloat16", "float32"]
    exact = by_torch(functools.partial(F.grid_sample, align_corners=False))
    assert_close(actual, exact(*(each.astype(float) for each in (dy, x, grid))))


def image_gradient(dy, grid, **options):
    step = jax.grad(lambda x, dy, grid: jnp.vdot(nn.grid_sample(x, grid, align_corners=True), dy))
    return run(step, np.zeros((*dy.shape[:2], 3, 3), dy.dtype), dy, grid, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_deterministic_gradient_does_not_depend_on_the_points_order(dtype):
    grid = RNG.uniform(-1, 1, (3, 1, 500, 2)).astype(dtype)
    # Each sample keeps its own precision, however small it is beside the others.
    dy = (normal(RNG, (3, 2, 1, 500)) * np.reshape([1, 1e30, 1e-30], (3, 1, 1, 1))).astype(dtype)
    first = image_gradient(dy, grid, deterministic=True)
    # Its workspace holds two samples, so this takes two rounds.
    limit = 2 * 18 * (16 if dtype == "float32" else 24)
    second = image_gradient(
        dy[..., ::-1], grid[:, :, ::-1], deterministic=True, workspace_limit=limit
    )
    assert first.tobytes() == second.tobytes()
    exact = image_gradient(np.float64(dy), np.float64(grid), served=False, route="reference")
    assert_close([*first], [*exact])
    assert image_gradient(dy[..., ::-1], grid[:, :, ::-1]).tobytes() != first.tobytes()


def test_the_deterministic_gradient_keeps_infinities_and_nan():
    dy = np.float32([[np.inf, 1], [-np.inf, 1], [np.inf, -np.inf], [np.nan, np.inf], [0, 0]])
    grid = np.full((1, 1, 2, 2), -0.5, "float32")
    dx = image_gradient(dy[None, :, None], grid, deterministic=True)
    np.testing.assert_array_equal(dx[0, :, 0, 0], [np.inf, -np.inf, np.nan, np.nan, 0])
    assert not dx[0, :, 2].any()


def test_to_second_order_in_both_modes():
    layer = functools.partial(nn.grid_sample, padding_mode="Reflection", align_corners=np.True_)
    check_grads(jax.jit(layer), (X, GRID), 2, eps=1e-6, atol=1e-4, rtol=1e-4)


def test_a_gradient_can_be_transposed():
    y, pullback = jax.vjp(nn.grid_sample, X, GRID)
    (actual,) = jax.linear_transpose(pullback, y)((X, GRID))
    assert_close(actual, jax.jvp(nn.grid_sample, (X, GRID), (X, GRID))[1])


@pytest.mark.parametrize("axes", [(0, None), (None, 1)])
def test_under_vmap(axes):
    step = with_gradients(nn.grid_sample)
    arrays = [a if n is None else np.stack([a, a / 2], n) for a, n in zip((X, GRID), axes)]
    actual = run(jax.vmap(step, (None, *axes)), DY, *arrays)
    with jco.options(route="reference"):
        expected = step(DY, *(a if n is None else a / 2 for a, n in zip((X, GRID), axes)))
    assert_close([each[1] for each in actual], expected)


def test_labels_lists_and_empty_grids():
    labels = np.arange(6, dtype="int32").reshape(1, 1, 2, 3) + 2**30
    y = nn.grid_sample(labels, [[[[-1.0, 1.0], [0.0, -1.0], [2.0, 0.0]]]], "nearest", "zeros", 1)
    assert (y.dtype, y.ravel().tolist()) == ("int32", [2**30 + 3, 2**30 + 1, 0])
    assert not jax.grad(lambda x: nn.grid_sample(x, GRID[:, :0]).sum())(X).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[0], GRID[0]), "x must have 2 or 3 spatial axes"),
        ((X, GRID[:1]), "grid must have x's batch"),
        ((X, GRID.swapaxes(1, 3)), "2 coordinates last"),
        ((X, None), "grid must be an array"),
        ((X[..., :0], GRID), "x's spatial axes must be static, and not empty"),
        ((X, GRID.astype(int)), "grid must be real floating-point"),
        ((X.astype(int), GRID), "x must be floating-point"),
        ((X, GRID, "bicubic"), "mode must be one of"),
        ((X, GRID, "nearest", "reflect"), "padding_mode must be one of"),
        ((X, GRID, "nearest", "zeros", "False"), "align_corners takes a static"),
    ],
)
def test_bad_arguments_are_named_with_the_shapes(arguments, message):
    with pytest.raises((ValueError, TypeError), match=rf"{message}.*x is \w+\[\d"):
        nn.grid_sample(*arguments)
