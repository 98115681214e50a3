"""Shardings beyond the batch: which are followed, which stay with XLA, and how they are found."""

import contextlib
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.core import jax_internals
from jax_cudnn_ops.diagnostics import explain

from support import assert_close, cuda_text, host, normal, with_gradients
from support.forcing import fusing_at_any_size

rng = np.random.default_rng(0)
# Rounding gives the maxima ties, and the offset would let a padding of zeros win.
X, W = (
    np.round(2 * normal(rng, (2, 4, 16, 12), "float32")) - 3,
    normal(rng, (4, 4, 3, 3), "float32"),
)
ROWS, TILES, CHANNELS = P(None, None, ("a", "b")), P(None, None, "b", "a"), P("a", "b")


def mesh_of(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))


def placed(array, spec, axis_type=AxisType.Auto):
    return jax.device_put(array, jax.NamedSharding(mesh_of(axis_type), spec))


def depthwise(x, w, padding="SAME", module=lax):
    return module.conv_general_dilated(x, w[:, :1], (1, 1), padding, feature_group_count=4)


def lax_pool(x, identity, combine, window=3, stride=2):
    lead = (1,) * (x.ndim - 2)
    return lax.reduce_window(
        x, identity, combine, (*lead, window, window), (*lead, stride, stride), "SAME"
    )


@pytest.fixture(autouse=True)
def _on_the_host(monkeypatch):
    monkeypatch.setattr(explain, "_platform_of", lambda devices: "gpu")
    with host.handlers():
        yield


def compared(layer, spec, axis_type=AxisType.Auto, x=X):
    """Checks a layer's value and gradients. Gives its compiled text, and the slices that ran."""
    dy = normal(rng, jax.eval_shape(layer, x, W).shape, "float32")
    with jco.options(route="reference"):
        expected = jax.jit(with_gradients(layer))(dy, x, W)

    def step(dy, x, w):
        y, pullback = jax.vjp(layer, x, w)
        if is_explicit:
            return y, *pullback(jax.reshard(dy, jax.typeof(y).sharding.spec))
        dx, dw = pullback(dy)
        return y, lax.with_sharding_constraint(dx, arrays[1].sharding), dw

    is_explicit = axis_type == AxisType.Explicit
    arrays = dy, placed(x, spec, axis_type), W
    with jax.set_mesh(mesh_of(axis_type)) if is_explicit else contextlib.nullcontext():
        compiled, before = jax.jit(step).lower(*arrays).compile(), len(host.slices_run)
        assert_close(jax.device_get(compiled(*arrays)), expected)
    return compiled.as_text(), len(host.slices_run) - before


# With each, a sharding and how many of its passes are ours.
FOLLOWED = {
    "epilogue": (
        lambda x, w: nn.conv(x, w, w[0, :, 0, 0], 1, 1, residual=x, activation="tanh"),
        TILES,
        3,
    ),
    "strided, widening": (lambda x, w: nn.conv(x, jnp.tile(w, (2, 1, 1, 1)), None, 2, 1), ROWS, 3),
    "dilated, axes swapped": (
        lambda x, w: nn.conv(x, w, None, 1, 2, 2),
        P(None, None, ("b", "a")),
        3,
    ),
    "transposed": (lambda x, w: nn.conv_transpose(x, w, None, 2, 1, 1), TILES, 3),
    "uneven shards": (lambda x, w: nn.conv(x[:, :, :15], w), ROWS, 3),
    "cropped": (lambda x, w: depthwise(x, w, [(-1, 3), (2, 0)], jco), TILES, 3),
    "softmax": (lambda x, w: nn.softmax(x, 1), TILES, 2),
    "average": (lambda x, w: nn.avg_pool(x, 3, 1, 1), TILES, 2),
}
BY_OUR_KERNELS = {
    "circular": (lambda x, w: nn.conv(x, w, None, 2, 1, padding_mode="circular"), TILES, 3),
    "maximum, uneven shards": (lambda x, w: nn.max_pool(x, 3, 2), ROWS, 2),
    "lax's wide minimum": (lambda x, w: lax_pool(x, np.inf, lax.min, 7, 1), TILES, 2),
    "interpolation": (lambda x, w: nn.interpolate(x, scale_factor=2), CHANNELS, 2),
    "sampling": (lambda x, w: nn.grid_sample(x, w[:2, :, :, :2] / 2), CHANNELS, 3),
}


@pytest.mark.parametrize("name", FOLLOWED | BY_OUR_KERNELS)
def test_each_device_runs_its_share(name):
    layer, spec, passes = (FOLLOWED | BY_OUR_KERNELS)[name]
    with jco.install(), jco.options(route="cudnn" if name in FOLLOWED else "auto", strict=True):
        text, slices = compared(layer, spec)
    assert slices == 4 * passes
    assert "all-gather" not in text or "uneven" in name  # A program's results must be even.


def chain(axes, x, w):
    """Its prologues do not keep zero, and its moments are of all the devices' positions."""
    y = depthwise(jax.nn.softplus(x / 4), w) + w[0, :, :1, :1]
    y = (y - y.mean(axes, keepdims=True)) * lax.rsqrt(y.var(axes, keepdims=True) + 1)
    return depthwise(jnp.cos(y * w[1, :, :1, :1]), w)


@pytest.mark.parametrize("axes", [(0, 2, 3), (2, 3)])
@pytest.mark.parametrize("spec", [TILES, CHANNELS], ids=["tiles", "channels"])
def test_a_fused_layer_that_devices_cannot_share_is_shared_without_its_programs(spec, axes):
    with fusing_at_any_size():
        text, slices = compared(jco.optimize(functools.partial(chain, axes)), spec)
    assert slices == 4 * 6
    assert "all-gather" not in text


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: nn.conv(x, w[:, :2], w[0, :, 0, 0], 1, 1, groups=2),
        lambda x, w: nn.conv_transpose(x, w[:, :2], w[0, :, 0, 0], 2, 1, 1, groups=2),
    ],
)
def test_explicit_results_keep_their_sharding(layer):
    spec = P(None, "a", "b", None)
    with jco.options(route="cudnn"):
        assert compared(layer, spec, AxisType.Explicit)[1] == 4 * 3
    assert jax.eval_shape(layer, placed(X, spec, AxisType.Explicit), W).sharding.spec == spec


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: nn.group_norm(x, 2, w[0, :, 0, 0], residual=x),
        lambda x, w: nn.layer_norm(x, 12, w[0, :, 0].ravel()),
    ],
)
def test_norms_keep_the_explicit_sharding_of_the_axes_that_they_merge(layer):
    text, slices = compared(layer, P("a", None, "b"), AxisType.Explicit)
    assert slices == 4 * 2
    assert "all-gather" not in text


def by_hand(axes, x, w):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 0.1)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: nn.batch_norm(x, None, None, w[0, :, 0, 0], training=True),
        lambda x, w: nn.layer_norm(x, 12),
        jco.optimize(functools.partial(by_hand, (2, 3))),
        jco.optimize(functools.partial(by_hand, 3)),
    ],
    ids=["batch", "layer", "fused instance", "fused layer"],
)
def test_a_norm_is_not_gathered_along_any_axis(layer, request):
    # Each merges the sharded axis with the one before it, for its kernel.
    spec = P(None, None, "a") if "layer" in request.node.name else P(None, None, None, "a")
    with fusing_at_any_size():
        assert [row.route for row in jco.explain(layer, placed(X, spec), W)][:1] == ["reference"]
        assert "all-gather" not in compared(layer, spec)[0]


UNDER_VMAP = {
    "avg_pool": lambda x, w: nn.avg_pool(x, 3, 1, 1),
    "max_pool": lambda x, w: nn.max_pool(x, 3, 2, dilation=2, return_indices=True)[0],
    "group_norm": lambda x, w: nn.group_norm(x, 2, w[0, :, 0, 0]),
    "softmax": lambda x, w: nn.softmax(x, 1),
}


@pytest.mark.parametrize(
    ("name", "spec", "axis_type"),
    [
        ("avg_pool", P(None, "a"), AxisType.Auto),
        ("group_norm", P("a"), AxisType.Auto),
        ("max_pool", P("a", "b"), AxisType.Auto),
        ("max_pool", P(("a", "b")), AxisType.Explicit),
        ("group_norm", P("a", "b"), AxisType.Explicit),
        ("softmax", P(None, "b"), AxisType.Auto),
    ],
    ids=str,
)
def test_a_batch_that_is_sharded_under_vmap_stays_with_xla(name, spec, axis_type):
    layer, x = jax.vmap(UNDER_VMAP[name], (0, None)), np.stack([X, -X, 2 * X, X + 1])
    text, slices = compared(layer, spec, axis_type, x)
    assert "all-gather" not in text
    assert (slices > 0) == (len(spec) == 1)
    reasons = {row.reason for row in jco.explain(layer, placed(x, spec, axis_type), W)}
    assert ("its batch is sharded under vmap" in reasons) == (len(spec) == 2)


def test_optimize_leaves_a_resize_along_an_explicitly_sharded_axis():
    def resize(x):
        return jax.image.resize(x, (*x.shape[:3], 2 * x.shape[3]), "linear")

    x = placed(X, ROWS, AxisType.Explicit)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        assert_close(jax.jit(jco.optimize(resize))(x), jax.jit(resize)(x))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("specs", [(P("a"), P("a", "b")), (P(None, None, "a"), P()), (P(), P("a"))])
def test_a_grid_or_its_image_may_be_sharded_along_any_axis(specs, axis_type):
    def step(x, grid):
        return jax.value_and_grad(lambda *a: jnp.sin(nn.grid_sample(*a)).sum(), (0, 1))(x, grid)

    arrays = X, W[:2, :, :, :2] / 2
    with jco.options(route="reference"):
        expected = jax.jit(step)(*arrays)
    with jax.set_mesh(mesh_of(axis_type)):
        before = len(host.slices_run)
        assert_close(jax.jit(step)(*map(placed, arrays, specs, [axis_type] * 2)), expected)
    # Any point may read any row, so XLA keeps an image whose rows are sharded.
    assert len(host.slices_run) - before >= 2 * 3 or specs[0] == P(None, None, "a")


def test_running_statistics_count_every_devices_positions():
    def update(x):
        return nn.batch_norm(x, *W[:2, :, 0, 0], training=True, return_stats=True)[1]

    with jco.options(route="reference"):
        assert_close(jax.jit(update)(placed(X, TILES, AxisType.Explicit)), jax.jit(update)(X))


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lambda x, w: nn.adaptive_max_pool(x, 1), np.where(X.min() == X, np.nan, X)),
        (lambda x, w: nn.adaptive_avg_pool(x, 1), X),
        (lambda x, w: nn.interpolate(x, (32, 36), mode="linear", align_corners=True), X),
        (lambda x, w: nn.conv(x, w, padding=1, padding_mode="reflect"), X),
    ],
)
def test_what_xla_runs_in_our_place_is_not_gathered(layer, x):
    text, slices = compared(layer, P("a", None, "b"), x=x)
    assert slices == 0
    assert "all-gather" not in text


LEFT = {
    "do not line up": (lambda x, w: depthwise(x, w, [(3, 3), (0, 1)]), ROWS),
    "reaches beyond": (lambda x, w: depthwise(x, jnp.tile(w, (1, 1, 4, 1))), ROWS),
    "does not divide its groups": (
        lambda x, w: lax.conv_general_dilated(x, w[:, :2], (1, 1), "SAME", feature_group_count=2),
        P(None, ("a", "b")),
    ),
    "sums over sharded channels": (lambda x, w: lax.conv(x, w, (2, 2), "SAME"), CHANNELS),
    "operands and results are sharded differently": (
        lambda x, w: lax.with_sharding_constraint(depthwise(x, w), P(None, ("a", "b"))),
        ROWS,
    ),
    "calls of this shape that are sharded differently": (
        lambda x, w: (depthwise(x, w), depthwise(lax.with_sharding_constraint(2 * x, CHANNELS), w)),
        ROWS,
    ),
    "sharded where its results are not": (
        lambda x, w: lax_pool(jnp.stack([x, x]), 0.0, lax.add, 3, 1),
        P(None, "a"),
    ),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_cannot_be_followed_lowers_as_under_lax_and_says_why(reason):
    layer, spec = LEFT[reason]
    with jax.set_mesh(mesh_of()):
        arrays = placed(X, spec), W
        before = jax.jit(layer).lower(*arrays).as_text()
        with jco.install():
            assert jax.jit(layer).lower(*arrays).as_text() == before
            rows = jco.explain(layer, *arrays)
    assert {(row.route, reason in row.reason) for row in rows} == {("reference", True)}


def test_strict_refuses_what_cannot_be_followed():
    with jco.options(strict=True), pytest.raises(jco.UnsupportedError, match="4 ways along axis 2"):
        jax.jit(lambda x: nn.adaptive_avg_pool(x, 5)).lower(placed(X, ROWS))


def test_explain_gives_each_devices_share():
    shardings = jax.NamedSharding(mesh_of(), ROWS), None
    (row,) = jco.explain(
        jax.jit(functools.partial(depthwise, module=jco), in_shardings=shardings), X, W
    )
    assert "for each device's float32 2x4x6x12 -> 2x4x4x12" in row.reason


def slices_of_calls(text):
    return set(re.findall(r"custom_call @jax_cudnn_ops.*: \(tensor<(\d+)x", text))


def test_a_batch_is_found_wherever_its_axis_began():
    def microbatches(xs, w):
        return lax.map(lambda x: nn.conv(x, w), xs)

    text = cuda_text(microbatches, placed(np.stack([X] * 3), P(None, "a")), W)
    assert slices_of_calls(text) == {"2"}
    assert "manual_computation" not in text


def test_parameters_that_outweigh_the_batch_are_still_gathered():
    def loss(x, w, dense):
        y = nn.conv(nn.conv(x, w, padding=1) + w[:, :1, :1, 0], 2 * w)
        return jnp.sum((y.reshape(4, -1) @ dense) ** 2)

    shapes = (4, 64, 4, 4), (64, 64, 3, 3), (256, 1024)
    arrays = [placed(np.ones(shape, "float32"), P("a")) for shape in shapes]
    with jco.options(strict=True):
        text = cuda_text(jax.grad(loss, (0, 1)), *arrays)
    assert slices_of_calls(text) == {"2"}
    assert "manual_computation" not in text


def test_fsdp_leaves_a_spatially_sharded_batch_its_handlers():
    def loss(x, w, bias):
        return jnp.sum(jnp.tanh(nn.conv(x, w, padding=1) + bias) ** 2)

    shapes, specs = (
        [(2, 8, 8, 8), (8, 8, 3, 3), (2, 8, 8, 8)],
        [P("a", None, "b"), P("a"), P(None, "a")],
    )
    arrays = [placed(np.ones(shape, "float32"), spec) for shape, spec in zip(shapes, specs)]
    rows = jco.explain(jax.grad(loss, (0, 1, 2)), *arrays)
    assert ["for each device's float32 1x8x" in row.reason for row in rows] == [True] * 3


def test_a_constraint_may_move_the_sharding_from_the_batch_to_another_axis():
    def layers(x, w):
        y = lax.with_sharding_constraint(nn.conv(x, w, padding=1), P(None, None, "a"))
        return nn.conv(y, w, stride=2, padding=1)

    with jax.set_mesh(mesh_of()):
        rows = jco.explain(layers, placed(X, P("a")), W)
    assert ["for each device's" in row.reason for row in rows] == [False, True]


def test_halos_are_exchanged_inside_a_partly_manual_shard_map():
    def layer(x, w):
        return nn.conv(x, w, padding=1)

    manual = jax.shard_map(
        layer, mesh=mesh_of(), in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"}
    )
    with jco.options(route="cudnn"):
        text, slices = compared(manual, P("a", None, "b"))
    assert (slices, "collective-permute" in text, "all-gather" in text) == (4 * 3, True, False)


@pytest.mark.parametrize("spec", [P("a"), ROWS], ids=str)
def test_a_sharded_program_is_exported_and_lowers_to_the_same_text_each_time(spec):
    def layer():
        return jax.jit(lambda x, w: depthwise(x, w, module=jco))

    arrays = placed(X, spec), placed(W, P())
    with jco.options(route="cudnn"):
        # JAX's compilation cache is keyed on that text.
        assert layer().lower(*arrays).as_text() == layer().lower(*arrays).as_text()
        exported = jax.export.export(
            layer(), platforms=["cpu"], disabled_checks=jco.export_checks()
        )(*arrays)
    loaded, before = jax.export.deserialize(exported.serialize()), len(host.slices_run)
    assert_close(jax.device_get(jax.jit(loaded.call)(*arrays)), depthwise(X, W))
    assert len(host.slices_run) == before + 4


def test_shardings_that_cannot_be_seen_leave_a_program_to_xla(monkeypatch):
    monkeypatch.delattr(jax_internals, "propagate_shardings")
    with warnings.catch_warnings(action="error"):
        assert "@jax_cudnn_ops" in cuda_text(lambda x, w: nn.conv(x, w), X, W)  # One device.
    arrays = placed(X, P("a")), W
    with pytest.warns(UserWarning, match="shardings cannot be seen"):
        assert "@jax_cudnn_ops" not in cuda_text(lambda x, w: nn.conv(x, w), *arrays)
    with pytest.warns(UserWarning, match="shardings cannot be seen"):
        assert jco.explain(nn.conv, *arrays)[0].reason == "its sharding cannot be seen"
