"""Wide channels-first layers are stored with their channels last, and their norms follow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jax_cudnn_ops as jco

from support import assert_close, crossed, in_float64_on_cpu, normal, on_handlers, with_gradients
from support.forcing import at_random, fusing_at_any_size


def conv(x, w):
    return lax.conv(x, w / np.sqrt(w[0].size).item(), (1, 1), "SAME")


def standardized(x, axes):
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    return jax.nn.standardize(wide, axes, epsilon=1e-5).astype(x.dtype)


NORMS = {
    "batch": lambda x: standardized(x, (0, 2, 3)),
    "instance": lambda x: standardized(x, (2, 3)),
    "group": lambda x: standardized(x.reshape(len(x), 4, -1, *x.shape[2:]), (2, 3, 4)),
    "flat_group": lambda x: standardized(x.reshape(len(x), 4, -1), 2),
}


def residual_block(norm):
    def block(x, first, second):
        y = jax.nn.silu(norm(conv(x, first)).reshape(x.shape))
        return jax.nn.silu(x + norm(conv(y, second)).reshape(x.shape))

    return block


def shapes(batch, width, size):
    image, weights = (batch, width, size, size + 1), (width, width, 3, 3)
    return image, image, weights, weights


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("width", "is_transposed"), [(32, False), (128, True)])
@pytest.mark.parametrize("norm", NORMS)
def test_all_calls_of_a_block_have_one_layout(norm, width, is_transposed, dtype):
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes(32, width, 63)]
    report = jco.explain(with_gradients(jco.optimize(residual_block(NORMS[norm]))), *arrays)
    assert {row.problem.name for row in report} >= {"conv"}
    assert {row.problem.channels_last for row in report} == {is_transposed}


def test_a_depthwise_layer_follows_its_neighbours_and_a_blur_does_not():
    def block(x, first, second):
        def depthwise(x, w):
            y = lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=len(w))
            return jax.nn.silu(y)

        y = depthwise(jax.nn.silu(NORMS["batch"](conv(x, first))), second[:, :1])
        return y.sum() + depthwise(y[:, :3], second[:3, :1]).sum()

    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes(64, 128, 63)[1:]]
    report = jco.explain(jax.grad(jco.optimize(block), (0, 1, 2)), *arrays)
    layouts = {(r.problem.groups, r.problem.channels_last) for r in report if "conv" in r.op}
    assert layouts == {(1, True), (128, True), (3, False)}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_devices_share_the_batch_and_mapped_members(axis_type):
    block, rng = residual_block(NORMS["group"]), np.random.default_rng(0)
    x, *weights = [normal(rng, shape, "float32") for shape in shapes(4, 64, 3)[1:]]

    def gradients(decorator, x, first, second):
        def loss(first):
            return jnp.sin(decorator(block)(x, first, second)).sum()

        return jax.vmap(jax.grad(loss))(jnp.stack([first, -first]))

    expected = jax.jit(functools.partial(gradients, lambda f: f))(x, *weights)
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])
    with fusing_at_any_size(), jax.set_mesh(mesh):
        step = jax.jit(functools.partial(gradients, jco.optimize))
        arrays = jax.device_put([x, *weights], [jax.P("batch"), jax.P(), jax.P()])
        assert any(row.op == "norm_gradient" for row in jco.explain(step, *arrays))
        assert_close(jax.device_get(step(*arrays)), jax.device_get(expected), "tf32")


@pytest.mark.parametrize(("norm", "precision"), crossed(NORMS, ["default", "highest"]))
def test_its_results_are_right(norm, precision):
    def block(x, first, second):
        # The layer's moments are not those that the first norm takes, so that has its own pass.
        y = jnp.concatenate([conv(x, first[:32]), conv(x, first[32:])], 1)
        with jax.default_matmul_precision(precision):
            return residual_block(NORMS[norm])(NORMS[norm](y).reshape(y.shape), first, second)

    rng = np.random.default_rng(0)
    arrays = [normal(rng, shape, "float32") for shape in shapes(2, 64, 4)]
    step = with_gradients(jco.optimize(block))
    with fusing_at_any_size(), at_random(rng):
        problems = [row.problem for row in jco.explain(step, *arrays)]
        actual = on_handlers(step, *arrays)
    assert any(each.op == "norm_moments" and each.channels_last for each in problems)
    assert_close(actual, in_float64_on_cpu(with_gradients(block), *arrays), "bfloat16")
