"""Tensors beyond what 16-bit grids and 32-bit indices reach."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

from support import assert_close, cuda_text, in_float64_on_cpu, normal, python, run
from support.forcing import in_every_way


def last_sample(layer, *weights):
    """x -> the last sample's value and input gradient."""

    def last(x):
        y, pullback = jax.vjp(lambda x: layer(x, *weights), x)
        return y[-1], pullback(y)[0][-1]

    return last


def last_sample_alone(layer, shape, *weights, **options):
    x, last = jax.random.normal(jax.random.key(0), shape, "bfloat16"), last_sample(layer, *weights)
    assert_close(run(last, x, **options), run(last, x[-1:], **options))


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


@pytest.mark.gpu
def test_batch_above_65535_on_each_route_and_rewrite():
    rng = np.random.default_rng(0)
    x, w = (normal(rng, shape, "bfloat16") for shape in ((70000, 4, 8, 8), (4, 4, 3, 3)))
    expected = in_float64_on_cpu(lambda x, w: last_sample(nn.conv, w)(x), x[-1:], w)
    for actual in in_every_way(last_sample(nn.conv, w), x):
        assert_close(actual, expected)


def only_the_output_exceeds_2_to_the_31_elements(route):
    w = normal(np.random.default_rng(0), (64, 3, 3, 3), "bfloat16")
    layer = functools.partial(nn.conv, padding=1)
    last_sample_alone(layer, (1024, 3, 224, 224), w, selection="heuristic", route=route)


def large_channels_first_volume(route):
    w = normal(np.random.default_rng(0), (16, 16, 1, 3, 3), "bfloat16")

    def last_plane(w):
        plane = jax.random.normal(jax.random.key(0), (1, 16, 1, 1282, 722), "bfloat16")
        x = plane * jnp.linspace(0, 1, 124, dtype="bfloat16")[:, None, None]
        return x[:, :, -1:, -40:], nn.conv(x, w)[:, :, -1:, -38:]

    x, actual = run(last_plane, w, selection="heuristic", route=route)
    assert_close(actual, in_float64_on_cpu(lambda x, w: lax.conv(x, w, (1, 1, 1), "VALID"), x, w))


def one_sample_exceeds_2_to_the_31_elements(route, side=2**14 + 2):
    rng = np.random.default_rng(0)
    dense, depthwise = (normal(rng, (8, width, 3, 3), "bfloat16") for width in (8, 1))
    layers = [
        lambda x: nn.conv(x, dense, channels_last=True),
        lambda x: nn.conv(x, depthwise, groups=8, channels_last=True),
        lambda x: nn.max_pool(x, 3, 1, channels_last=True),
    ]
    corner = normal(rng, (1, 12, 12, 8), "bfloat16")
    margins = [(0, 0), (side - 12, 0), (side - 12, 0), (0, 0)]
    for layer in layers:
        # Whether cuDNN has a 64-bit engine is its own affair, but our kernels must serve theirs.
        actual = run(
            lambda x, layer=layer: layer(jnp.pad(x, margins))[:, -10:, -10:],
            corner,
            served=route == "auto" and layer is not layers[0],
            selection="heuristic",
            route=route,
        )
        assert_close(actual, in_float64_on_cpu(layer, corner))


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["auto", "cudnn"])
@pytest.mark.parametrize(
    "case",
    [
        only_the_output_exceeds_2_to_the_31_elements,
        large_channels_first_volume,
        one_sample_exceeds_2_to_the_31_elements,
    ],
)
def test_huge_tensors(case, route):
    # In a process of its own, which gives its tens of gigabytes back to the other workers.
    program = f"""
        from ops import test_large_tensors as tests
        tests.{case.__name__}({route!r})
    """
    settings = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "JAX_CUDNN_OPS_CACHE_DIR": "none"}
    python(program, JAX_ENABLE_X64=1, **settings)


def lowered(layer, *shapes, **options):
    with jco.options(selection="heuristic", **options):
        return cuda_text(layer, *(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes))


@pytest.mark.parametrize(
    ("layer", "weights"),
    [
        (lambda x, w: nn.conv(x, w, groups=8), [(8, 1, 3, 3)]),
        (lambda x: nn.max_pool(x, 2), []),
        (lambda x: nn.avg_pool(x, 2), []),
        (lambda x: nn.softmax(x, 1), []),
    ],
)
def test_our_kernels_index_a_huge_sample_in_64_bits(layer, weights):
    assert 'INDEX = "int64"' in lowered(layer, (1, 8, 2**14, 2**14), *weights)
    assert 'INDEX = "int32"' in lowered(layer, (1, 8, 2**13, 2**13), *weights)


@pytest.mark.parametrize(
    "layer",
    [nn.relu, nn.softmax, lambda x: nn.avg_pool(x, 2), lambda x: nn.local_response_norm(x, 3)],
)
def test_cudnns_32_bit_functions_leave_a_huge_sample_to_xla(layer):
    assert "@jax_cudnn_ops" not in lowered(layer, (1, 8, 2**14, 2**14), route="cudnn")
    with pytest.raises(jco.UnsupportedError, match=r"under 2\^31 elements a sample"):
        lowered(layer, (1, 8, 2**14, 2**14), route="cudnn", strict=True)


def test_no_route_gets_an_axis_that_it_cannot_count():
    shapes = (1, 3, 2**31 + 8), (16, 3, 7)
    assert "@jax_cudnn_ops" not in lowered(lambda x, w: nn.conv(x, w, stride=2), *shapes)
    assert "@jax_cudnn_ops_kernel" not in lowered(lambda x: nn.avg_pool(x, 2), shapes[0])
    dilated = functools.partial(nn.max_pool, kernel_size=(1, 2), dilation=(2**40, 1))
    assert "@jax_cudnn_ops_kernel" not in lowered(dilated, (1, 3, 8, 8))


def test_a_long_axis_does_not_become_a_table_in_the_program():
    def pools(x):
        return nn.avg_pool(x, 3, 1, 1, count_include_pad=False), nn.max_pool(
            x, 2, return_indices=True
        )

    assert len(lowered(pools, (1, 1, 2**20), route="reference")) < 20_000


def test_indices_that_would_outgrow_int32_are_refused():
    with pytest.raises(ValueError, match=r"under 2\^31 elements a channel"):
        lowered(lambda x: nn.max_pool(x, 2), (1, 1, 2**16, 2**15))
    with pytest.raises(ValueError, match=r"under 2\^31 elements a channel"):
        lowered(lambda x: nn.max_unpool(x, x.astype("int32"), 2), (1, 1, 2**15, 2**14))
