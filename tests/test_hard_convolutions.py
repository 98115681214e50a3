"""Inputs on which other cuDNN wrappers, or XLA, have gone wrong."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    FLOATS,
    NHWC,
    ON_GPU,
    assert_close,
    in_float64_on_cpu,
    normal,
    python,
    run,
    with_gradients,
)

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.config import Options
from jax_cudnn_ops.gpu import local_gpu
from jax_cudnn_ops.primitives import core
from jax_cudnn_ops.routes.cudnn_convolution import ROUTE
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.heat import try_plan

every_route = pytest.mark.parametrize("route", ["auto", "cudnn", "reference"])
NWC = ("NWC", "WIO", "NWC")


def check(
    lhs_shape, rhs_shape, strides, padding, dtype="float64", served=True, route="auto", **more
):
    ours, theirs = (
        functools.partial(
            module.conv_general_dilated, window_strides=strides, padding=padding, **more
        )
        for module in (jco, lax)
    )
    rng = np.random.default_rng(0)
    lhs, rhs = normal(rng, lhs_shape, dtype), normal(rng, rhs_shape, dtype)
    arrays = normal(rng, jax.eval_shape(theirs, lhs, rhs).shape, dtype), lhs, rhs
    actual = run(with_gradients(ours), *arrays, served=served and route != "reference", route=route)
    assert_close(actual, in_float64_on_cpu(with_gradients(theirs), *arrays))


@every_route
def test_float64_is_accurate(route):
    check((2, 16, 16, 8), (3, 3, 8, 8), (1, 1), "SAME", dimension_numbers=NHWC, route=route)


@every_route
def test_highest_precision_does_not_use_tf32(route):
    x = np.outer(np.arange(1, 32), np.arange(1, 68))[None].astype("float32")
    w = np.tile(np.float32([-1, 0, 1]), (1, 31, 1))
    conv = functools.partial(
        jco.conv_general_dilated, window_strides=(1,), padding="VALID", precision="highest"
    )
    result = run(conv, x, w, served=route != "reference", route=route)
    np.testing.assert_array_equal(result, np.full((1, 1, 65), 992))


@pytest.mark.parametrize("selection", ["autotune", "exhaustive", "heuristic"])
@pytest.mark.parametrize("route", ["auto", "cudnn"])
def test_no_transform_engine_blurs_an_exact_zero(route, selection):
    mask = np.random.default_rng(0).integers(0, 2, (1, 320, 5, 5)).astype("float32")
    assert run(nn.conv, mask, 1 - mask, route=route, selection=selection).item() == 0


@every_route
def test_float16_accumulates_in_float32(route):
    rng = np.random.default_rng(0)
    # Sums of these are exact in f32, and far from it in f16.
    x, w = (
        rng.integers(0, 24, shape).astype("float16")
        for shape in ((1, 64, 5, 7, 13), (64, 64, 3, 1, 1))
    )
    arguments = {"window_strides": (1, 1, 1), "padding": [(1, 1), (0, 0), (0, 0)]}
    ours = functools.partial(jco.conv_general_dilated, **arguments)
    expected = in_float64_on_cpu(functools.partial(lax.conv_general_dilated, **arguments), x, w)
    actual = run(ours, x, w, served=route != "reference", route=route)
    np.testing.assert_array_equal(actual, expected.astype("float16"))


@every_route
def test_wider_output_type_keeps_narrow_gradients(route):
    rng = np.random.default_rng(0)
    arrays = (
        normal(rng, (1, 5, 6), "float32"),
        normal(rng, (1, 4, 8), "bfloat16"),
        normal(rng, (5, 4, 3), "bfloat16"),
    )
    ours = with_gradients(
        lambda x, w: jco.conv_general_dilated(x, w, (1,), "VALID", preferred_element_type="float32")
    )
    theirs = with_gradients(lambda x, w: lax.conv_general_dilated(x, w, (1,), "VALID"))
    actual = run(ours, *arrays, served=route != "reference", route=route)
    assert [array.dtype.name for array in actual] == ["float32", "bfloat16", "bfloat16"]
    assert_close(actual, in_float64_on_cpu(theirs, *arrays))


@every_route
@pytest.mark.parametrize(
    ("groups", "expected"), [(1, [-64516, 0, 508, 65024]), (2, [-32258, 0, 254, 32512])]
)
def test_int8_with_int32_output(route, groups, expected):
    x = np.full((1, 4, 1, 1), -127, "int8")
    w = np.repeat(np.int8([127, 0, -1, -128]), 4 // groups).reshape(4, -1, 1, 1)
    conv = functools.partial(
        jco.conv_general_dilated,
        window_strides=(1, 1),
        padding="VALID",
        feature_group_count=groups,
        preferred_element_type="int32",
    )
    result = run(conv, x, w, served=route != "reference", route=route)
    np.testing.assert_array_equal(result.ravel(), np.int32(expected), strict=True)


def relu_of_nan(dtype, bias, **options):
    x = jnp.ones((32, 28, 28, 64), dtype).at[1, 5, 5, 3].set(np.nan)
    layer = functools.partial(nn.conv, padding=1, activation="relu", channels_last=True)
    arrays = (
        x,
        jnp.ones((64, 64, 3, 3), dtype),
        jnp.ones(64, dtype).at[7].set(np.nan) if bias else None,
    )
    expected = np.zeros(x.shape, bool)
    expected[..., 7] = bias
    expected[1, 4:7, 4:7] = True
    np.testing.assert_array_equal(np.isnan(run(layer, *arrays, **options)), expected)


@every_route
@pytest.mark.parametrize("selection", ["autotune", "heuristic"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_relu_after_a_convolution_keeps_nan(route, selection, dtype):
    relu_of_nan(dtype, True, served=route != "reference", route=route, selection=selection)


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_fused_relu_engine_keeps_nan(dtype, bias, monkeypatch):
    problem = jco.explain(
        lambda x, w, b: nn.conv(x, w, b, padding=1, activation="relu", channels_last=True),
        jnp.ones((32, 28, 28, 64), dtype),
        jnp.ones((64, 64, 3, 3), dtype),
        jnp.ones(64, dtype) if bias else None,
    )[0].problem
    options = Options(selection="exhaustive")
    engines = {s["engine"]: s for s in reversed(ROUTE.candidates(problem, options, local_gpu()))}
    for settings in engines.values():
        if plan := try_plan(ROUTE, problem, settings, local_gpu(), options):
            choice = Choice("cudnn", "", (), {**settings, "workspace": plan.workspace_bytes})
            monkeypatch.setattr(core, "choose", lambda *_, choice=choice: choice)
            relu_of_nan(dtype, bias)


def test_empty_operands():
    assert nn.conv(np.ones((0, 3, 3, 3)), np.ones((5, 3, 3, 3))).shape == (0, 5, 1, 1)
    padded = nn.conv(np.ones((2, 32, 0, 5)), np.ones((5, 32, 2, 2)), padding=1)
    np.testing.assert_array_equal(padded, np.zeros((2, 5, 1, 6)), strict=True)
    check((0, 3, 3, 3), (5, 3, 3, 3), (1, 1), "VALID", served=False)
    check((2, 3, 2), (5, 3, 4), (1,), "VALID", served=False)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize(
    ("n", "c", "size", "o", "k"),
    [
        (2, 8, 6, 8, 1),
        (2, 1, 6, 8, 3),
        (2, 8, 6, 1, 3),
        (1, 8, 6, 8, 3),
        (4, 8, 1, 8, 1),
        (1, 1, 1, 1, 1),
    ],
)
def test_axes_of_size_one(n, c, size, o, k, dtype, channels_last):
    if channels_last:
        check((n, size, size, c), (k, k, c, o), (1, 1), "SAME", dtype, dimension_numbers=NHWC)
    else:
        check((n, c, size, size), (o, c, k, k), (1, 1), "SAME", dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_stride_above_the_window(dtype):
    check((8, 3, 32, 32), (4, 3, 1, 1), (2, 2), "VALID", dtype)
    check((2, 3, 4, 9), (4, 3, 1, 14), (1, 1), [(0, 0), (13, 13)], dtype, lhs_dilation=(1, 8))
    check((2, 8, 4, 9), (8, 8, 1, 2), (1, 1), [(0, 0), (1, 7)], dtype, lhs_dilation=(1, 8))


def test_stride_with_dilation():
    check((2, 4, 16), (16, 4, 3), (2,), "SAME", "bfloat16", rhs_dilation=(2,))


@every_route
@pytest.mark.parametrize("padding", [(-2, 2), (2, -2), (-3, -4), (7, 9), (0, 1)])
def test_awkward_padding(padding, route):
    check(
        (2, 18, 24),
        (2, 24, 5),
        (2,),
        [padding],
        "float32",
        route=route,
        dimension_numbers=NWC,
        precision="highest",
    )


@pytest.mark.parametrize("rank", [0, 4])
def test_ranks_that_cudnn_lacks(rank):
    check((2, 3, *[4] * rank), (5, 3, *[2] * rank), (1,) * rank, "SAME", served=False)


def test_complex_gradients():
    rng = np.random.default_rng(0)
    arrays = [normal(rng, s) + 1j * normal(rng, s) for s in ((2, 5, 4), (2, 3, 7), (5, 3, 2))]
    ours, theirs = (
        with_gradients(lambda x, w, m=m: m.conv_general_dilated(x, w, (2,), "SAME"))
        for m in (jco, lax)
    )
    with jax.default_device(jax.devices("cpu")[0]):
        expected = theirs(*arrays)
    for got, wanted in zip(ours(*arrays), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-12, atol=1e-12)


def last_sample_alone(layer, shape, *weights, **options):
    """Checks the last sample's value and input gradient against that sample run alone."""

    def last(x):
        y, pullback = jax.vjp(lambda x: layer(x, *weights), x)
        return y[-1], pullback(y)[0][-1]

    x = jax.random.normal(jax.random.key(0), shape, "bfloat16")
    assert_close(run(last, x, **options), run(last, x[-1:], **options))


def only_the_output_exceeds_2_to_the_31_elements():
    w = normal(np.random.default_rng(0), (64, 3, 3, 3), "bfloat16")
    last_sample_alone(
        functools.partial(nn.conv, padding=1), (1024, 3, 224, 224), w, selection="heuristic"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["auto", "cudnn"])
@pytest.mark.parametrize("selection", ["autotune", "heuristic"])
def test_batch_above_65535(route, selection):
    w, shape = normal(np.random.default_rng(0), (4, 4, 3, 3), "bfloat16"), (70000, 4, 8, 8)
    options = {"route": route, "selection": selection}
    last_sample_alone(nn.conv, shape, w, **options)
    last_sample_alone(nn.max_pool, shape, 3, **options)
    last_sample_alone(nn.avg_pool, shape, 3, **options)
    last_sample_alone(nn.local_response_norm, shape, 3, **options)
    last_sample_alone(nn.log_softmax, shape, 1, **options)


def large_channels_first_volume():
    w = normal(np.random.default_rng(0), (16, 16, 1, 3, 3), "bfloat16")

    def last_plane(w):
        plane = jax.random.normal(jax.random.key(0), (1, 16, 1, 1282, 722), "bfloat16")
        x = plane * jnp.linspace(0, 1, 124, dtype="bfloat16")[:, None, None]
        return x[:, :, -1:, -40:], nn.conv(x, w)[:, :, -1:, -38:]

    x, actual = run(last_plane, w, selection="heuristic")
    assert_close(actual, in_float64_on_cpu(lambda x, w: lax.conv(x, w, (1, 1, 1), "VALID"), x, w))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [only_the_output_exceeds_2_to_the_31_elements, large_channels_first_volume]
)
def test_huge_tensors(case):
    # In a process of its own, which gives its tens of gigabytes back to the other workers.
    program = (
        f"import sys; sys.path.insert(0, sys.argv[1]); import {__name__} as t; t.{case.__name__}()"
    )
    python(
        program,
        Path(__file__).parent,
        XLA_PYTHON_CLIENT_ALLOCATOR="platform",
        JAX_CUDNN_OPS_CACHE_DIR="none",
    )


@pytest.mark.parametrize("limit", [2**30, 2**20, 0])
def test_workspace_stays_within_the_limit(limit):
    x, w = (
        jax.ShapeDtypeStruct((1024, 1, 1024, 1024), "float16"),
        jax.ShapeDtypeStruct((1, 1, 1, 1), "float16"),
    )
    with jco.options(deterministic=True, workspace_limit=limit, strict=True):
        lowered = jax.jit(nn.conv_transpose).trace(x, w).lower(lowering_platforms=("cuda",))
    declared = int(lowered.as_text().split("workspace = ")[1].split()[0])
    assert declared <= limit
    if ON_GPU:
        assert lowered.compile().memory_analysis().temp_size_in_bytes <= declared + 4096
