"""An input gradient adds the cotangent of a skip connection that starts at its layer's input."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet
from jax.sharding import AxisType

import jax_cudnn_ops as jco
from jax_cudnn_ops.ops.convolution import fusing

from support import assert_close, crossed, host, normal, with_gradients
from support.forcing import fusing_at_any_size
from support.fused_layers import assert_right, conv, exact_in_tf32, norm

IMAGE, FILTER, ROW = (2, 8, 8, 8), (3, 3, 8, 8), (8,)
ACTIVATIONS = {"relu": jax.nn.relu, "leaky_relu": jax.nn.leaky_relu, "silu": jax.nn.silu}


def without_norms(x, w, weight, layout="NHWC"):
    for _ in range(2):
        x = x + conv(jax.nn.silu(conv(jax.nn.silu(x), w, 1, layout)), w, 1, layout)
    return x


def with_norms(x, w, weight, layout="NHWC", activation=jax.nn.relu):
    """Two of ResNet's blocks."""
    normed = functools.partial(
        norm, "batch", weight=weight, bias=weight, channels=layout.index("C")
    )
    x = activation(normed(x))
    for _ in range(2):
        x = activation(x + normed(conv(x, w, 1, layout)))
    return x


def arrays_of(dtype="float64"):
    rng = np.random.default_rng(0)
    return [normal(rng, shape, dtype) for shape in (IMAGE, IMAGE, FILTER, ROW)]


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_blocks_without_norms_are_nothing_but_convolutions(layout):
    arrays = exact_in_tf32(np.random.default_rng(0), IMAGE, IMAGE, FILTER, ROW)
    operations = assert_right(functools.partial(without_norms, layout=layout), arrays, "bfloat16")
    assert all(name.startswith("jco_conv") for name in operations)
    assert sum(operations.values()) == 12


@pytest.mark.parametrize(("name", "layout"), crossed(ACTIVATIONS, ["NHWC", "NCHW"]))
def test_after_a_norm_it_also_applies_a_slope_that_follows_from_the_result(name, layout):
    layers = functools.partial(with_norms, layout=layout, activation=ACTIVATIONS[name])
    arrays, step = arrays_of(), with_gradients(jco.optimize(layers))
    with fusing_at_any_size():
        assert_close(jax.jit(step)(*arrays), jax.jit(with_gradients(layers))(*arrays), "float32")
        rows = jco.explain(step, *arrays)
    epilogues = [row.problem.epilogue for row in rows if row.op == "conv_input_gradient"]
    assert [len(each.operands) for each in epilogues] == [1 + (name != "silu")] * 2
    assert [row.op for row in rows].count("norm_gradient") == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_such_blocks_are_right_on_our_kernels(dtype):
    # Far from its kink, so that no rounding moves a value across.
    def activation(x):
        return jax.nn.leaky_relu(x, 0.9375)

    layers = functools.partial(with_norms, activation=activation)
    assert_right(layers, arrays_of(dtype), "bfloat16")


def test_xla_adds_it_where_no_kernel_of_ours_would():
    def takes_no_addend(problem, options):
        return problem.kind != "input_gradient" or not problem.epilogue

    arrays, step = arrays_of(), with_gradients(jco.optimize(with_norms))
    with fusing_at_any_size(), mock.patch.object(fusing, "own_kernel_competes", takes_no_addend):
        actual, rows = jax.jit(step)(*arrays), jco.explain(step, *arrays)
    assert [r.problem.epilogue for r in rows if r.op == "conv_input_gradient"] == [None] * 2
    assert_close(actual, jax.jit(with_gradients(with_norms))(*arrays), "float32")


def test_a_reader_before_the_layer_leaves_the_slope_with_the_norm():
    def layers(x, w, weight):
        x = jax.nn.relu(norm("batch", x, weight, weight, 3))
        return jnp.cumsum(x, 1) + jnp.flip(jnp.tanh(conv(x, w)), 1) * x

    arrays, step = arrays_of(), with_gradients(jco.optimize(layers))
    with fusing_at_any_size():
        assert_close(jax.jit(step)(*arrays), jax.jit(with_gradients(layers))(*arrays), "float32")
        assert [row.op for row in jco.explain(step, *arrays)].count("norm_gradient") == 1


def test_one_that_ends_in_a_concatenation_stays_with_xla():
    def passes_it(join):
        layers = jco.optimize(lambda x, w: join(jnp.flip(jnp.tanh(conv(x, w)), 1), x))
        return "_with_skip" in str(jax.make_jaxpr(layers)(*arrays_of()[1:3]))

    with fusing_at_any_size():
        assert passes_it(jnp.add)
        assert not passes_it(lambda *pair: jnp.concatenate(pair, -1))


def test_a_layer_that_the_loss_does_not_use_gets_exact_zeros():
    def loss(x, w, weight):
        x = jax.nn.relu(norm("batch", x, weight, weight, 3))
        probe = jnp.tanh(conv(x, w))
        return jnp.cumsum(x, 1).sum(), probe

    _, x, w, weight = arrays_of()
    gradient = functools.partial(jax.grad, argnums=(0, 1, 2), has_aux=True)
    with fusing_at_any_size():
        actual, _ = jax.jit(gradient(jco.optimize(loss)))(x, w * np.nan, weight)
    assert not actual[1].any()
    assert_close(actual, jax.jit(gradient(loss))(x, w, weight)[0], "float32")


@pytest.mark.parametrize("layers", [without_norms, with_norms])
def test_it_has_both_modes_second_order_and_vmap(layers):
    _, *arrays = arrays_of()

    def transformed(layers):
        def loss(*arrays):
            return jnp.sin(jax.checkpoint(layers)(*arrays)).sum()

        gradient, (x, w, weight) = jax.grad(loss, (0, 1, 2)), arrays
        ensemble = jax.vmap(layers, (None, 0, None))
        return (
            jax.jvp(layers, arrays, arrays),
            jax.grad(loss, 1)(*arrays),
            jax.jvp(gradient, arrays, arrays),
            jax.grad(lambda *given: sum(jnp.square(g).sum() for g in gradient(*given)))(*arrays),
            jax.grad(lambda *a: jnp.sin(ensemble(*a)).sum(), (0, 1))(x, jnp.stack([w, -w]), weight),
        )

    with fusing_at_any_size():
        actual = jax.jit(lambda: transformed(jco.optimize(layers)))()
    assert_close(actual, jax.jit(lambda: transformed(layers))(), "float32")


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_it_passes_a_padding_and_the_reshapes_of_vmap(mode):
    def block(x, w):
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1)), mode)[None]
        return x * jnp.flip(jnp.tanh(lax.conv(padded, w.T / 8, (1, 1), "VALID")[0]), 1)

    layers, (*arrays, _) = jax.vmap(block, (0, None)), arrays_of()
    step = with_gradients(jco.optimize(layers))
    with fusing_at_any_size():
        assert "_with_skip" in str(jax.make_jaxpr(jco.optimize(layers))(*arrays[1:]))
        assert_close(jax.jit(step)(*arrays), jax.jit(with_gradients(layers))(*arrays), "float32")


def in_a_loop(layers):
    return lambda x, *rest: lax.scan(lambda x, _: (layers(x, *rest), None), x, length=2)[0]


def by_device(layers):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = jax.P("data"), jax.P(), jax.P()
    return jax.shard_map(layers, mesh=mesh, in_specs=specs, out_specs=specs[0])


@pytest.mark.parametrize("layers", [without_norms, with_norms])
@pytest.mark.parametrize("around", [in_a_loop, by_device, jax.checkpoint])
def test_it_is_found_inside(around, layers):
    arrays, optimized = arrays_of(), jco.optimize(around(layers))
    with fusing_at_any_size():
        assert "_with_skip" in str(jax.make_jaxpr(optimized)(*arrays[1:]))
        steps = (jax.jit(with_gradients(each)) for each in (optimized, around(layers)))
        assert_close(*(step(*arrays) for step in steps), "float32")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_it_keeps_a_batch_sharded(axis_type):
    (dy, x, *rest), step = arrays_of(), jax.jit(with_gradients(jco.optimize(with_norms)))
    expected = jax.jit(with_gradients(with_norms))(dy, x, *rest)
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    with fusing_at_any_size(), jax.set_mesh(mesh), host.handlers():
        arrays = *jax.device_put((dy, x), jax.P("data")), *rest
        assert "_with_skip" in str(jax.make_jaxpr(jco.optimize(with_norms))(*arrays[1:]))
        assert "all-gather" not in step.lower(*arrays).compile().as_text()
        assert_close(step(*arrays), expected, "float32")


def test_jet_checkify_and_transposition_see_through_it():
    def block(x, w):
        return x * jnp.flip(jnp.tanh(conv(x, w)), 1)

    def linear(x, w):
        return x + jnp.flip(2 * conv(3 * x, w), 1)

    def results(decorator):
        series = jet.jet(lambda x: decorator(block)(x, w), (x,), ((dy, x),))
        return series, jax.linear_transpose(lambda x: decorator(linear)(x, w), x)(dy)

    dy, x, w, _ = arrays_of()
    with fusing_at_any_size():
        for function in block, linear:
            assert "_with_skip" in str(jax.make_jaxpr(jco.optimize(function))(x, w))
        plain = jax.jit(lambda: results(lambda function: function))()
        assert_close(jax.jit(lambda: results(jco.optimize))(), plain, "float32")
        checked = jax.jit(checkify.checkify(jco.optimize(block), checkify.float_checks))
        assert "nan generated by primitive: conv" in checked(x + np.inf, 0 * w)[0].get()
        assert checked(x, w)[0].get() is None
