"""The norms, beyond the random cases of the differential run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.sharding import AxisType
from jax.test_util import check_grads

from jax_cudnn_ops import nn

from support import assert_close, host, normal, run, with_gradients
from support.cases import by_torch

RNG = np.random.default_rng(0)
X, R, W = normal(RNG, (4, 6, 5, 6)), normal(RNG, (4, 6, 5, 6)), normal(RNG, 6)
MEAN, VARIANCE = normal(RNG, 6), 1 + normal(RNG, 6) ** 2
# The arguments after x that both libraries take, and then the weight.
NORMS = {
    "batch_norm": lambda f, x, w, **more: f(x, None, None, w, w, True, **more),
    "group_norm": lambda f, x, w, **more: f(x, 2, w, w, **more),
    "instance_norm": lambda f, x, w, **more: f(x, None, None, w, w, **more),
    "layer_norm": lambda f, x, w, **more: f(x, [6], w, w, **more),
    "rms_norm": lambda f, x, w, **more: f(x, [6], w, 1e-5, **more),
}


def ours(name, **more):
    return functools.partial(NORMS[name], getattr(nn, name), **more)


def theirs(name):
    return by_torch(functools.partial(NORMS[name], getattr(F, name)))


@pytest.mark.parametrize("name", ["batch_norm", "group_norm", "instance_norm", "layer_norm"])
@pytest.mark.parametrize("route", ["auto", "reference"])
def test_a_large_mean_with_a_small_spread(name, route):
    x, cotangent = (
        (100 + 0.01 * normal(RNG, (3, 6, 700, 6))).astype("float32"),
        normal(RNG, (3, 6, 700, 6), "float32"),
    )
    arrays = cotangent, x, W.astype("float32")
    actual = run(with_gradients(ours(name)), *arrays, served=route == "auto", route=route)
    # The mean itself is stored in f32, to within 4e-4 of the spread.
    for got, wanted in zip(
        actual, theirs(name)(*(a.astype("float64") for a in arrays)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, 0, 1e-3 * np.abs(wanted).max())


def test_gradients_that_cancel_are_not_rounded_apart():
    x = normal(RNG, (2, 6, 64), "bfloat16")
    _, dx, _ = run(with_gradients(ours("instance_norm")), np.ones_like(x), x, W.astype("float32"))
    assert np.abs(dx.astype("float32")).max() < 1e-5


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("uses_input", [True, False])
def test_running_statistics(name, uses_input):
    running = [torch.tensor(array) for array in (MEAN, VARIANCE)]
    y = getattr(F, name)(torch.tensor(X), *running, torch.tensor(W), None, uses_input, 0.3)

    def layer(x, momentum):
        return getattr(nn, name)(
            x, MEAN, VARIANCE, W, None, uses_input, momentum, return_stats=True
        )

    expected = [tensor.numpy() for tensor in (y, *running)]
    assert_close(run(layer, X, 0.3, served=uses_input), expected)


@pytest.mark.parametrize(("name", "served"), [("batch_norm", True), ("group_norm", False)])
def test_no_spatial_axes(name, served):
    arrays = R[:, :, 0, 0], X[:, :, 0, 0], W
    assert_close(
        run(with_gradients(ours(name)), *arrays, served=served), theirs(name)(*arrays), "float32"
    )


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("shape", [(0, 6, 5, 6), (2, 6, 0, 6)])
def test_empty_tensors(name, shape):
    x = np.zeros(shape)
    y, dx, _ = run(with_gradients(ours(name)), x, x, W, served=False)
    assert y.shape == dx.shape == shape


@pytest.mark.parametrize(
    ("name", "activation", "has_residual"),
    [
        ("batch_norm", "silu", False),
        ("group_norm", "gelu", True),
        ("instance_norm", "tanh", True),
        ("layer_norm", "elu", True),
        ("rms_norm", None, True),
    ],
)
def test_both_modes_to_second_order(name, activation, has_residual):
    @jax.jit
    def layer(x, w, r):
        return ours(name, activation=activation, residual=r if has_residual else None)(x, w)

    check_grads(layer, (X, W, R), 2, eps=1e-6)


@pytest.mark.parametrize("name", ["group_norm", "layer_norm"])
def test_a_gradient_can_be_transposed(name):
    def layer(x):
        return ours(name, activation="silu")(x, W)

    pullback = jax.vjp(layer, X)[1]
    assert_close(jax.linear_transpose(pullback, R)((R,)), jax.jvp(layer, (X,), (R,))[1])


@pytest.mark.parametrize("name", ["batch_norm", "layer_norm"])
@pytest.mark.parametrize("axes", [(0, None), (0, 0)])
def test_vmap(name, axes):
    step, weights = with_gradients(ours(name)), np.stack([W, W if axes[1] is None else -W])
    mapped = jax.vmap(step, (None, *axes))
    arrays = R, np.stack([X, R]), W if axes[1] is None else weights
    expected = zip(*(theirs(name)(R, x, w) for x, w in zip((X, R), weights)))
    served = name == "batch_norm" or axes[1] is None
    assert_close(run(mapped, *arrays, served=served), [*map(np.stack, expected)])


@pytest.mark.parametrize("how", ["vmap", "shard_map"])
def test_axis_name_joins_the_batches(how):
    def layer(x, w, axis_name=None):
        return nn.batch_norm(
            x, MEAN, VARIANCE, w, None, True, return_stats=True, axis_name=axis_name
        )

    def joined(x, w):
        local = functools.partial(layer, axis_name="data")
        if how == "vmap":
            y, stats = jax.vmap(local, (0, None), (0, None), "data")(
                x.reshape(2, 2, *x.shape[1:]), w
            )
            return y.reshape(x.shape), stats
        mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
        specs = jax.P("data"), jax.P()
        return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs)(x, w)

    with host.handlers():
        assert_close(*(jax.jit(with_gradients(f))((R, (W, W)), X, W) for f in (joined, layer)))


@pytest.mark.parametrize("name", ["batch_norm", "layer_norm"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_reduces_only_sums(name, axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), host.handlers():
        arrays = *jax.device_put((R, X), jax.P("data")), W
        compiled = jax.jit(with_gradients(ours(name))).lower(*arrays).compile()
        assert "jax_cudnn_ops_kernel" in compiled.as_text()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(*arrays), theirs(name)(R, X, W))


def test_f32_parameters_leave_a_16_bit_result():
    x = jnp.ones((2, 6, 5, 6), "bfloat16")
    assert {jax.eval_shape(ours(name), x, W.astype("float32")).dtype for name in NORMS} == {x.dtype}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_the_default_eps_of_rms_norm(dtype):
    x = jnp.full((2, 8), 2.0**-26 if dtype == "float64" else 2.0**-12, dtype)
    expected = F.rms_norm(torch.tensor(np.asarray(x, "float64")).to(getattr(torch, dtype)), [8])
    assert_close(nn.rms_norm(x, np.int64(8)), expected.double().numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.batch_norm(X, None, None), "running_mean and running_var are needed"),
        (lambda: nn.batch_norm(X, MEAN, None, training=True), "give both"),
        (lambda: nn.batch_norm(X, MEAN[:3], VARIANCE), r"running_mean must have shape \[6\]"),
        (lambda: nn.batch_norm(X[:1, :, 0, 0], None, None, training=True), "more than one value"),
        (lambda: nn.batch_norm(W, MEAN, VARIANCE), "0 to 3 spatial axes"),
        (
            lambda: nn.batch_norm(X, MEAN, VARIANCE, None, None, True, None, return_stats=True),
            "momentum",
        ),
        (lambda: nn.group_norm(X, 4), "num_groups=4 must divide x's 6 channels"),
        (lambda: nn.group_norm(X, 2, eps=-1), "eps must be finite and not negative"),
        (lambda: nn.group_norm(X.astype("int32"), 2), "x must be real floating-point"),
        (lambda: nn.instance_norm(X, activation="swish"), "activation must be"),
        (lambda: nn.instance_norm(X, residual=X[:3]), "residual must have the result's shape"),
        (lambda: nn.layer_norm(X, 5), r"normalized_shape \[5\] must be the end"),
        (lambda: nn.layer_norm(X, ()), "normalized_shape"),
        (lambda: nn.rms_norm(X, (5, 6), W), r"weight must have shape \[5, 6\]"),
    ],
)
def test_bad_arguments_are_named_with_the_shapes(call, message):
    with pytest.raises((ValueError, TypeError), match=rf"{message}.*x is \w+\[\d"):
        call()
