"""Sharded operands, on four CPU devices and in the CUDA lowering."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

from support import NHWC, assert_close, cuda_text, normal

rng = np.random.default_rng(0)
X, W = normal(rng, (8, 8, 8, 4)), normal(rng, (3, 3, 4, 4))


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))


def place(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def conv(module, x, w, **more):
    return module.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC, **more)


def gradients(module):
    return jax.grad(lambda x, w: jnp.sum(conv(module, x, w) ** 2), (0, 1))


def slices_of_calls(text):
    return re.findall(r"custom_call @jax_cudnn_ops.*: \(tensor<(\d+)x", text)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_sliced_for_the_devices(axis_type):
    mesh = mesh_of(axis_type)
    x, w = place(mesh, X, "x"), place(mesh, W)
    with jax.set_mesh(mesh), jco.options(strict=True):
        actual, expected = (jax.jit(gradients(module))(x, w) for module in (jco, lax))
        assert slices_of_calls(cuda_text(gradients(jco), x, w)) == ["4"] * 3
    assert_close(actual, expected)
    assert [jax.typeof(a) for a in actual] == [jax.typeof(e) for e in expected]


def test_explicit_sharding_needs_no_mesh_in_scope():
    mesh = mesh_of(AxisType.Explicit)
    actual, expected = (conv(module, place(mesh, X, "x"), place(mesh, W)) for module in (jco, lax))
    assert_close(actual, expected)
    assert jax.typeof(actual) == jax.typeof(expected)


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "out_sharding", "served"),
    [
        (("x",), (), P(), True),
        ((None, "x"), (), None, True),
        ((), (None, None, None, "x"), P(None, None, None, "x"), True),
        ((None, None, None, "x"), (), P(), False),
    ],
)
def test_out_sharding_and_other_sharded_axes(x_spec, w_spec, out_sharding, served):
    mesh = mesh_of(AxisType.Explicit)
    x, w = place(mesh, X, *x_spec), place(mesh, W, *w_spec)
    with jax.set_mesh(mesh):
        actual, expected = (conv(module, x, w, out_sharding=out_sharding) for module in (jco, lax))
        text = cuda_text(lambda x, w: conv(jco, x, w, out_sharding=out_sharding), x, w)
    assert_close(actual, expected)
    assert jax.typeof(actual) == jax.typeof(expected)
    assert ("jax_cudnn_ops" in text) == served


def test_vmap_over_an_explicitly_sharded_axis():
    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        actual = jax.vmap(lambda x, w: conv(jco, x[None], w)[0], (0, None))(
            place(mesh, X, "x"), place(mesh, W)
        )
    assert_close(actual, conv(lax, X, W))
    assert jax.typeof(actual).sharding.spec == P("x", None, None, None)


@pytest.mark.parametrize("layer", [nn.conv, nn.conv_transpose])
@pytest.mark.parametrize("x_is_placed", [False, True])
def test_layers_take_sharded_parameters(layer, x_is_placed):
    def loss(*arrays):
        return jnp.sum(layer(*arrays, channels_last=True) ** 2)

    mesh, arrays = mesh_of(AxisType.Explicit), (X, W.T, W[0, 0, 0])
    placed = [place(mesh, array, "x") for array in arrays]
    expected = jax.jit(jax.grad(loss, (0, 1, 2)))(*arrays)
    with jax.set_mesh(mesh):
        actual = jax.grad(loss, (0, 1, 2))(placed[0] if x_is_placed else X, *placed[1:])
    assert_close(actual, expected)


def layers(x, w):
    last = {"channels_last": True}
    y = conv(jco, x, w) + nn.conv(x, w.T, w[0, 0, 0], padding=1, activation="tanh", **last)
    y = nn.max_unpool(*nn.max_pool(y, 2, return_indices=True, **last), 2, **last)
    y = nn.adaptive_max_pool(nn.avg_pool(nn.local_response_norm(y, 3), 3, 1, 1, **last), 3, **last)
    return jnp.sum(nn.log_softmax(nn.relu(y), 1) ** 2)


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_every_layer_takes_a_sharded_batch(mode):
    mesh = mesh_of(AxisType.Auto if mode == "auto" else AxisType.Explicit)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(jax.grad(layers, (0, 1)))(X, W)
    loss = layers
    if mode == "shard_map":
        loss = jax.shard_map(
            lambda x, w: lax.psum(layers(x, w), "x"), in_specs=(P("x"), P()), out_specs=P()
        )
    arguments = place(mesh, X, "x"), place(mesh, W)
    with jax.set_mesh(mesh), jco.options(strict=True, selection="heuristic"):
        actual = jax.jit(jax.grad(loss, (0, 1)))(*arguments)
        text = cuda_text(jax.grad(loss, (0, 1)), *arguments)
    assert_close(actual, expected)
    assert set(slices_of_calls(text)) == {"1" if mode == "shard_map" else "4"}
