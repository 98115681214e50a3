"""`nn` against torch.nn.functional, in values and gradients, under each route."""

import functools

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, assert_close, normal, pick, run, with_gradients

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

ROUTES = ("auto", "cudnn", "reference")
torch.set_num_threads(1)


def seeded(count):
    cases = [(seed, route) for seed in range(count) for route in ROUTES]
    return pytest.mark.parametrize(("seed", "route"), cases)


def tensor(array):
    return torch.tensor(np.asarray(array, "float64"), requires_grad=True)


def to_last(array, channels_last=True):
    return np.moveaxis(array, 1, -1) if channels_last else array


def check(rng, ours, theirs, arrays, route, served, moved=(), precision=None):
    """`moved` lists the arrays that `ours` takes channels-last; then its result is so too."""
    tensors = [tensor(array) for array in arrays]
    value = theirs(*tensors)
    cotangent = normal(rng, tuple(value.shape), arrays[0].dtype)
    gradients = torch.autograd.grad(value, tensors, tensor(cotangent).detach())
    expected = [to_last(value.detach().numpy(), bool(moved))]
    expected += [to_last(gradient.numpy(), at in moved) for at, gradient in enumerate(gradients)]
    given = [to_last(array, at in moved) for at, array in enumerate(arrays)]
    actual = run(
        with_gradients(ours),
        to_last(cotangent, bool(moved)),
        *given,
        served=served and route != "reference",
        route=route,
        selection=pick(rng, "autotune", "heuristic"),
    )
    assert {array.dtype for array in actual} == {arrays[0].dtype}
    assert_close(actual, expected, precision)


def sizes(rng, rank, *choices):
    return tuple(pick(rng, *choices) for _ in range(rank))


@seeded(24)
def test_conv(seed, route):
    rng = np.random.default_rng([0, seed])
    rank, dtype, groups = pick(rng, 1, 2, 2, 3), pick(rng, *FLOATS), pick(rng, 1, 1, 2, 8)
    inputs, outputs = pick(rng, 1, 3, 8), pick(rng, 1, 2, 8) * groups
    padding = pick(rng, "same", "valid", 1, sizes(rng, rank, 0, 1, 2, 5))
    stride = 1 if padding == "same" else sizes(rng, rank, 1, 1, 2, 3)
    geometry = (stride, padding, sizes(rng, rank, 1, 1, 2), groups)
    activation, channels_last = pick(rng, None, "relu", "sigmoid", "tanh"), pick(rng, False, True)
    if dtype in ("float16", "bfloat16") and activation == "relu":
        # Whole numbers, so that rounding cannot move a sum across zero.
        draw = lambda shape: rng.integers(-1, 2, shape).astype(jax.numpy.dtype(dtype))  # noqa: E731
    else:
        draw = lambda shape: (normal(rng, shape) / 3).astype(jax.numpy.dtype(dtype))  # noqa: E731
    arrays = {
        "x": draw((2, inputs * groups, *sizes(rng, rank, 7, 8, 10))),
        "weight": draw((outputs, inputs, *sizes(rng, rank, 1, 2, 3, 4))),
    }
    torch_conv = getattr(F, f"conv{rank}d")
    shape = torch_conv(*map(tensor, arrays.values()), None, *geometry).shape
    arrays |= pick(rng, {}, {"bias": draw(outputs)}, {"bias": draw(outputs)})
    arrays |= pick(rng, {}, {"residual": draw(tuple(shape))})

    def theirs(*values):
        given = dict(zip(arrays, values))
        y = torch_conv(*values[:2], given.get("bias"), *geometry) + given.get("residual", 0)
        return getattr(torch, activation)(y) if activation else y

    def ours(*values):
        given = dict(zip(arrays, values))
        extras = {
            "activation": activation,
            "residual": given.get("residual"),
            "precision": "highest",
        }
        return nn.conv(
            *values[:2], given.get("bias"), *geometry, **extras, channels_last=channels_last
        )

    moved = [at for at, name in enumerate(arrays) if channels_last and name in ("x", "residual")]
    check(rng, ours, theirs, list(arrays.values()), route, True, moved)


@seeded(12)
def test_conv_transpose(seed, route):
    rng = np.random.default_rng([1, seed])
    rank, dtype, groups = pick(rng, 1, 2, 3), pick(rng, *FLOATS), pick(rng, 1, 2, 4, 8)
    inputs, outputs = pick(rng, 1, 4) * groups, pick(rng, 1, 3, 8)
    stride, channels_last = sizes(rng, rank, 1, 2, 3), pick(rng, False, True)
    extra = tuple(int(rng.integers(step)) for step in stride)
    geometry = (stride, sizes(rng, rank, 0, 1, 2), extra, groups, sizes(rng, rank, 1, 1, 2))
    shapes = [
        (3, inputs, *sizes(rng, rank, 5, 6)),
        (inputs, outputs, *sizes(rng, rank, 1, 2, 3, 4)),
    ]
    arrays = [normal(rng, shape, dtype) for shape in shapes + pick(rng, [], [outputs * groups])]

    def theirs(x, w, bias=None):
        return getattr(F, f"conv_transpose{rank}d")(x, w, bias, *geometry)

    def ours(x, w, bias=None):
        return nn.conv_transpose(
            x, w, bias, *geometry, precision="highest", channels_last=channels_last
        )

    check(rng, ours, theirs, arrays, route, True, [0] * channels_last)


def random_image(rng, rank):
    shape = (pick(rng, 1, 3), pick(rng, 1, 3, 4, 16), *sizes(rng, rank, 7, 8, 11, 12))
    # Rounded, so that maxima tie.
    return np.round(2 * normal(rng, shape)).astype(jax.numpy.dtype(pick(rng, *FLOATS)))


def random_window(rng, rank):
    window = sizes(rng, rank, 1, 2, 3, 3, 4)
    padding = tuple(int(rng.integers(size // 2 + 1)) for size in window)
    return window, pick(rng, None, 1, 2, sizes(rng, rank, 1, 2, 3, 5)), padding


def check_pool(rng, name, x, arguments, route, served):
    channels_last = pick(rng, False, True)

    def ours(x):
        return getattr(nn, name)(x, *arguments, channels_last=channels_last)

    def theirs(x):
        if x.ndim == 3 and name == "avg_pool":  # PyTorch's 1-D form has no divisor_override.
            lifted = [
                (n, *np.ravel(a))
                for n, a in zip(
                    (1, 1, 0), (arguments[0], arguments[1] or arguments[0], arguments[2])
                )
            ]
            return F.avg_pool2d(x[:, :, None], *lifted, *arguments[3:])[:, :, 0]
        return getattr(F, f"{name}{x.ndim - 2}d")(x, *arguments)

    check(rng, ours, theirs, [x], route, served, [0] * channels_last)
    if "max" in name:
        expected = getattr(F, f"{name}{x.ndim - 2}d")(tensor(x), *arguments, return_indices=True)
        indexed = functools.partial(
            getattr(nn, name), return_indices=True, channels_last=channels_last
        )
        actual = run(
            lambda x: indexed(x, *arguments),
            to_last(x, channels_last),
            served=route == "auto",
            route=route,
        )
        assert actual[1].dtype == np.int32
        for got, wanted in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(
                got.astype("float64"), to_last(wanted.detach().numpy(), channels_last)
            )


@seeded(28)
def test_max_pool(seed, route):
    rng = np.random.default_rng([2, seed])
    rank = pick(rng, 1, 2, 2, 3)
    dilation, ceil_mode = pick(rng, 1, 1, 1, sizes(rng, rank, 1, 2)), pick(rng, False, False, True)
    arguments = (*random_window(rng, rank), dilation, ceil_mode)
    served = route == "auto" or (dilation == 1 and not ceil_mode)
    check_pool(rng, "max_pool", random_image(rng, rank), arguments, route, served)


@seeded(28)
def test_avg_pool(seed, route):
    rng = np.random.default_rng([3, seed])
    rank = pick(rng, 1, 2, 2, 3)
    ceil_mode, divisor = pick(rng, False, False, True), pick(rng, None, None, None, 5)
    arguments = (*random_window(rng, rank), ceil_mode, pick(rng, False, True), divisor)
    served = route == "auto" or not (ceil_mode or divisor)
    check_pool(rng, "avg_pool", random_image(rng, rank), arguments, route, served)


@seeded(8)
@pytest.mark.parametrize("name", ["adaptive_avg_pool", "adaptive_max_pool"])
def test_adaptive_pools(name, seed, route):
    rng = np.random.default_rng([4, seed])
    rank = pick(rng, 1, 2, 3)
    x = random_image(rng, rank)
    size = pick(rng, 4, (*sizes(rng, rank - 1, None, 1, 2, 3, 15), pick(rng, 2, 3, 5, 15)))
    check_pool(rng, name, x, (size,), route, route == "auto")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["adaptive_avg_pool", "adaptive_max_pool"])
def test_global_pools(name, route):
    rng = np.random.default_rng(0)
    check_pool(rng, name, random_image(rng, 2), (1,), route, route == "cudnn")


@pytest.mark.parametrize("seed", range(12))
def test_max_unpool(seed):
    rng = np.random.default_rng([5, seed])
    rank, channels_last = pick(rng, 1, 2, 3), pick(rng, False, True)
    image, (window, stride, padding) = random_image(rng, rank), random_window(rng, rank)
    pooled, indices = getattr(F, f"max_pool{rank}d")(
        tensor(image), window, stride, padding, return_indices=True
    )
    size = pick(rng, image.shape[2:], image.shape)

    def theirs(x):
        return getattr(F, f"max_unpool{rank}d")(x, indices, window, stride, padding, size)

    def ours(x):
        given = to_last(image, channels_last).shape if size == image.shape else size
        at = to_last(indices.numpy(), channels_last)
        return nn.max_unpool(x, at, window, stride, padding, given, channels_last=channels_last)

    check(
        rng,
        ours,
        theirs,
        [pooled.detach().numpy().astype(image.dtype)],
        ROUTES[seed % 3],
        False,
        [0] * channels_last,
    )


@seeded(14)
def test_local_response_norm(seed, route):
    rng = np.random.default_rng([6, seed])
    shape = (2, pick(rng, 1, 3, 20), *sizes(rng, pick(rng, 1, 2, 3), 1, 4, 5))
    size, channels_last = pick(rng, 1, 2, 3, 4, 5, 16), pick(rng, False, True)
    arguments = (size, pick(rng, 1e-4, 0.7), pick(rng, 0.75, 1.5), pick(rng, 1.0, 2))
    check(
        rng,
        lambda x: nn.local_response_norm(x, *arguments, channels_last=channels_last),
        lambda x: F.local_response_norm(x, *arguments),
        [normal(rng, shape, pick(rng, *FLOATS))],
        route,
        route == "cudnn" or not channels_last,
        [0] * channels_last,
    )


@seeded(10)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(name, seed, route):
    rng = np.random.default_rng([7, seed])
    shape = sizes(rng, pick(rng, 1, 2, 3, 4), 2, 3, 8, 21, 36)
    axis = int(rng.integers(-len(shape), len(shape)))
    served = route == "cudnn" or np.prod(shape[axis:]) // shape[axis] >= 32
    ours, theirs = (
        functools.partial(getattr(m, name), **{word: axis})
        for m, word in ((nn, "axis"), (F, "dim"))
    )
    check(rng, ours, theirs, [normal(rng, shape, FLOATS[seed % 4])], route, served)


@seeded(4)
@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh"])
def test_activations(name, seed, route):
    rng = np.random.default_rng([8, seed])
    x = normal(rng, pick(rng, (), (37,), (2, 3, 4, 5, 2, 2)), FLOATS[seed])
    check(rng, getattr(nn, name), getattr(torch, name), [x], route, route == "cudnn")
    with jco.options(route="auto"):
        assert [row.route for row in jco.explain(getattr(nn, name), x)] == ["reference"]


@pytest.mark.parametrize("name", ["conv", "max_pool", "avg_pool"])
@pytest.mark.parametrize("route", ROUTES)
def test_uneven_padding_is_explicit_padding(name, route):
    rng = np.random.default_rng(0)
    x, w = normal(rng, (2, 4, 9, 8)), normal(rng, (4, 4, 3, 3))
    second, fill = (
        (w, tensor(w)) if name == "conv" else (3, 3),
        -np.inf if name == "max_pool" else 0,
    )
    check(
        rng,
        lambda x: getattr(nn, name)(x, second[0], stride=2, padding=[(2, 0), (0, 2)]),
        lambda x: getattr(F, f"{name}2d")(F.pad(x, (0, 2, 2, 0), value=fill), second[1], stride=2),
        [x],
        route,
        route == "auto" or name == "conv",
    )
