"""The CUDA lowering's text, `strict`, `explain` and export."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.core.problem import Slicing

from support import (
    NHWC,
    ON_GPU,
    assert_close,
    cuda_text,
    in_float64_on_cpu,
    normal,
    with_gradients,
)

X, W = np.ones((4, 8, 8, 8), "float32"), np.ones((3, 3, 8, 8), "float32")


def strided(module, x, w):
    return module.conv_general_dilated(x, w, (2, 2), "SAME", dimension_numbers=NHWC)


def test_each_pass_is_one_call_with_the_true_geometry():
    with jco.options(selection="heuristic"):
        text = cuda_text(with_gradients(lambda x, w: strided(jco, x, w)), X[:, :4, :4], X, W)
    calls = re.findall(r"custom_call @jax_cudnn_ops_convolution_v1.*", text)
    kinds = sorted(re.search(r'kind = "(\w+)"', call)[1] for call in calls)
    assert kinds == ["forward", "input_gradient", "kernel_gradient"]
    for call in calls:
        for attribute in (
            "low = dense<0>",
            "high = dense<1>",
            "stride = dense<2>",
            'num_batch_dims = "1"',
            "sdy.sharding_rule",
        ):
            assert attribute in call
    assert "stablehlo.pad" not in text


def test_a_transposed_convolution_writes_no_zeros():
    with jco.options(selection="heuristic"):
        text = cuda_text(lambda x, w: jco.conv_transpose(x, w, (2, 2), "SAME"), X, W)
    assert 'kind = "input_gradient"' in text
    assert "stablehlo.pad" not in text


def test_a_bias_and_relu_join_the_call():
    with jco.options(selection="heuristic"):
        text = cuda_text(
            lambda x: nn.conv(x, W.T, X[0, 0, 0], activation="relu", channels_last=True), X
        )
    assert re.search(r'activation = "relu".*bias = 1', text)
    assert "stablehlo.add" not in text


@pytest.mark.parametrize(
    ("layer", "route", "reason"),
    [
        (lambda: nn.conv(X, W.T, padding=1).astype(int), "reference", None),
        (lambda: nn.relu(X), "auto", None),
        (lambda: nn.conv(X[:0], W.T), "auto", None),
        (lambda: jco.conv_general_dilated(X + 0j, X + 0j, (1, 1), "VALID"), "auto", "complex64"),
        (lambda: jco.conv_general_dilated(X[0, 0], X[0, 0], (), ()), "auto", "1 to 3 spatial axes"),
        (lambda: nn.local_response_norm(X, 17), "auto", "size up to 16"),
        (lambda: nn.local_response_norm(X, 4, k=0), "auto", "k from 1e-5"),
        (lambda: nn.max_pool(X, 2, dilation=2), "cudnn", "no dilation"),
    ],
)
def test_strict_raises_where_only_the_reference_accepts(layer, route, reason):
    with jco.options(route=route, strict=reason is None):
        assert "jax_cudnn_ops" not in cuda_text(layer)
    if reason:
        with jco.options(route=route, strict=True):
            jax.jit(layer).trace().lower(lowering_platforms=("cpu",))
            with pytest.raises(jco.UnsupportedError, match=reason):
                cuda_text(layer)


@pytest.mark.parametrize(
    ("batch", "devices", "expected"),
    [
        (8, 1, Slicing(1, 1)),
        (12, 8, Slicing(4, 1)),
        (2048, 1, Slicing(1, 2)),
        (6144, 2, Slicing(2, 2)),
        (2053, 1, Slicing(1, 2053)),
        (2**31 - 1, 1, Slicing(1, 1)),  # A prime, and too many pieces.
    ],
)
def test_batches_are_sliced_for_devices_and_for_32_bit_indices(batch, devices, expected):
    with jco.options(route="reference"):
        (row,) = jco.explain(nn.relu, jax.ShapeDtypeStruct((batch, 2**20), "float16"))
    assert row.problem.slicing(devices) == expected


def test_explain_lists_every_call_wherever_it_is():
    def model(x, w):
        x = strided(jco, x, w) + strided(jco, x, w)
        x = lax.fori_loop(0, 2, lambda _, x: jax.jit(nn.relu)(x), x)
        return lax.cond(x.sum() > 0, lambda: nn.max_pool(x, 2), lambda: x[..., :2, :4])

    report = jco.explain(model, X, W)
    routes = ["cudnn", "cudnn", "reference", "kernel"] if ON_GPU else ["reference"] * 4
    assert [(row.op, row.route) for row in report] == list(
        zip(["conv", "conv", "relu", "max_pool"], routes)
    )
    assert [row.time_us is None for row in report] == [route == "reference" for route in routes]
    assert re.search(r"2  conv +f32 4x8x8x8 -> 4x8x4x4 window=3x3", str(report))


def test_explain_works_under_a_transfer_guard_and_inside_jit():
    def note(x):
        found.append([row.op for row in jco.explain(nn.relu, x)])

    found, x = [], jax.device_put(X)
    with jax.transfer_guard("disallow"):
        note(x)
    jax.jit(note)(x)
    assert found == [["relu"]] * 2


def test_an_exported_program_runs_on_either_platform():
    rng = np.random.default_rng(0)
    x, w = normal(rng, X.shape), normal(rng, W.shape)
    export = jax.export.export(
        jax.jit(lambda x, w: strided(jco, x, w)),
        platforms=("cpu", "cuda"),
        disabled_checks=jco.export_checks(),
    )
    exported = export(x, w)
    assert "jax_cudnn_ops_convolution_v1" in exported.mlir_module()
    assert_close(exported.call(x, w), in_float64_on_cpu(lambda x, w: strided(lax, x, w), x, w))


@pytest.mark.parametrize("shape", ["n, 8, 8, 8", "n, 2 * h, w, 8"])
def test_symbolic_shapes_take_the_reference(shape):
    def model(module):
        return lambda x: module.conv_transpose(
            strided(module, x, W), W, (2, 2), "SAME", precision="highest"
        )

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32")
    exported = jax.export.export(jax.jit(model(jco)), platforms=("cpu", "cuda"))(symbolic)
    np.testing.assert_array_equal(exported.call(X), model(lax)(jnp.asarray(X)))


def test_layers_take_a_symbolic_batch():
    def model(x):
        return nn.softmax(nn.max_pool(nn.conv(x, W.T, activation="relu"), 2), 1)

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 8"), "float32")
    exported = jax.export.export(jax.jit(model), platforms=("cpu", "cuda"))(symbolic)
    np.testing.assert_allclose(exported.call(X), np.full((4, 8, 3, 3), 1 / 8))
