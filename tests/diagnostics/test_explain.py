"""What `explain` takes, and how it shows what it found."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from skimage import io

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.diagnostics import explain

from support import NHWC, ON_GPU
from support.fake_gpu import Engine, FakeGpu
from support.steps import FRAMEWORKS, framework_step


def array(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def conv(x, w, stride=1, **more):
    return lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", dimension_numbers=NHWC, **more)


def on_cpu(*arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jco.explain(*arguments)


NAMES = {
    "linen": "Model/Conv_0",
    "nnx": r"steps\.py:\d+",
    "equinox": "Sequential/Conv",
    "haiku": "conv2_d",
    "keras": r".*depthwise_conv2d.*|steps\.py:\d+",
}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_it_takes_each_frameworks_step(name):
    step, args, kwargs = framework_step(name, jco.optimize)
    before = jax.tree.leaves(args)
    report = jco.explain(step, *args, **kwargs)
    assert collections.Counter(row.op for row in report) == {"conv": 3, "conv_kernel_gradient": 2}
    assert [row.count for row in report if row.op == "conv_kernel_gradient"] == [2, 2]
    assert re.fullmatch(f"({NAMES[name]})(_1)?", report[0].name)
    assert "reference" not in {row.route for row in report.merged}
    assert all(a is b for a, b in zip(before, jax.tree.leaves(args), strict=True))


def test_a_number_may_be_a_flag_or_stand_for_an_array():
    x = array(1, 1, 8)
    for size in (2, np.int64(2)):
        (row,) = jco.explain(jax.jit(nn.max_pool, static_argnums=1), x, size)
        assert row.problem.window == (2,)
    assert not jco.explain(lambda x, pools: nn.max_pool(x, 2) if pools else x, x, pools=False)
    for step in (
        lambda x, gain, flag: nn.relu(x * gain.astype(x.dtype)) if flag else x,
        lambda x, gain, flag: nn.relu(x * gain**-0.5 * flag.astype(x.dtype)),
    ):
        (row,) = jco.explain(step, jax.typeof(np.ones(8)), 0, True)
        assert re.fullmatch(r"test_explain\.py:\d+", row.name)
    with pytest.raises(AttributeError, match="'float' object has no attribute 'nothing'"):
        jco.explain(lambda gain: gain.nothing, 0.5)


def test_what_is_no_function_to_trace_is_refused():
    with pytest.raises(TypeError, match="got ndarray: pass it uncalled"):
        jco.explain(np.ones(3))
    with pytest.raises(TypeError, match="already compiled"):
        jco.explain(jax.jit(lambda: 0).lower().compile())


def tower(x, w, wide):
    with jax.named_scope("stem"):
        x = nn.max_pool(x, 2, channels_last=True)
    with jax.named_scope("a/very/long/path/" * 9 + "<b>$\\block$"):
        x = lax.scan(lambda x, _: (jax.jit(conv)(x, w), None), x, length=5)[0]
    return conv(conv(x, w), wide)


TOWER = tower, array(256, 128, 128, 16), array(3, 3, 16, 16), array(3, 3, 16, 1024)


def test_equal_layers_are_merged_named_and_ranked_in_120_columns():
    report = on_cpu(*TOWER)
    assert [(r.op, r.count) for r in report] == [("max_pool", 1), *[("conv", 6)] * 2, ("conv", 1)]
    assert report[0].name == "stem"
    assert re.fullmatch(r"test_explain\.py:\d+", report[2].name)
    assert [(r.op, r.count) for r in report.merged] == [("conv", 1), ("conv", 6), ("max_pool", 1)]
    lines = str(report).splitlines()
    assert max(map(len, lines)) <= 120
    assert sum("256x16x64x64 -> 256x16x64x64" in line for line in lines) == 1
    assert re.match(r"Total: 8 calls, >[\d.]+ us. Ours: 7 calls.* XLA's: 1 call,", lines[-1])


def test_without_a_gpu_the_rows_say_what_runs_and_the_table_what_would():
    report = on_cpu(*TOWER)
    assert {(r.route, r.reason) for r in report} == {("reference", "it runs on cpu, not CUDA")}
    assert [r.route for r in report.preview] == ["kernel", *["tensor_core"] * 2, "reference"]
    assert "what an H100 would take" in str(report)
    assert report.flops == 0
    assert (jco.explain(nn.relu, array(4)).preview is None) == ON_GPU


@pytest.mark.usefixtures("empty_cache")
def test_timed_calls_are_ranked_by_their_times(monkeypatch):
    FakeGpu(monkeypatch).engines = [Engine(40)]
    monkeypatch.setattr(explain, "_platform_of", lambda devices: "gpu")

    def layers(x, w):
        return nn.conv(x, w), [nn.conv(x[:1], w) for _ in range(3)]

    with jco.options(route="cudnn"):
        report = jco.explain(layers, array(2, 8, 16), array(8, 8, 3))
    assert [(row.count, row.total_us) for row in report.merged] == [(3, 120), (1, 40)]
    assert str(report).endswith(
        "Total: 4 calls, 160.0 us. Ours: 4 calls, 160.0 us. XLA's: 0 calls, 0.0 us."
    )
    assert report.flops == 5 * 2 * 14 * 8 * 8 * 3


@pytest.mark.parametrize(
    "geometry",
    [{}, {"stride": 2}, {"rhs_dilation": (3, 1)}, {"stride": 3, "feature_group_count": 2}],
    ids=str,
)
def test_flops_are_counted_as_xla_counts_them(geometry):
    layer = functools.partial(conv, **geometry)
    x, w = array(2, 9, 11, 4), array(3, 4, 4 // geometry.get("feature_group_count", 1), 6)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(layer).lower(x, w).cost_analysis()["flops"]
    report = on_cpu(jax.grad(lambda x, w: jnp.sum(layer(x, w)), (0, 1)), x, w)
    assert [row.problem.flops for row in report] == [expected] * 3


def test_a_notebook_gets_a_table_in_which_names_stay_text():
    markup = on_cpu(*TOWER)._repr_html_()
    assert markup.count("<tr>") == 4
    assert "&lt;b&gt;" in markup
    assert "<b>" not in markup


def test_it_draws_where_the_time_goes(tmp_path):
    def ours_in(report):
        report.save(tmp_path / "report.png")
        return (io.imread(tmp_path / "report.png")[..., :3] == (0x2A, 0x7A, 0xB9)).all(-1).sum()

    empty = jco.explain(jnp.sin, 1.0)
    assert "no convolution" in str(empty)
    assert ours_in(on_cpu(*TOWER)) > 10 * ours_in(empty)


def test_it_begins_with_our_share_and_the_largest_things_left():
    @jax.custom_vjp
    def guarded(x, w):
        return jax.nn.silu(conv(x, w))

    guarded.defvjp(lambda x, w: jax.vjp(guarded.fun, x, w), lambda back, dy: back(dy))

    def loss(w, wide, x):
        with jax.named_scope("head"):
            return jnp.square(conv(jax.nn.silu(conv(guarded(x, w), w)), wide)).sum()

    with jco.install():
        text = str(on_cpu(jax.grad(loss), *TOWER[2:], TOWER[1]))
    first = " ".join(text.split("\n\n")[0].split())
    assert re.search(r"runs \d+% of the layers' work: \d of \d calls, with 2 patterns fused", first)
    assert re.search(r"first: - \d+%, \d calls?, such as conv in head: XLA runs an ordinary", first)
    assert "silu in head: it lies inside a custom_vjp, whose rule is yours. Remove the" in first
    assert "Nothing is fused here" not in text
    assert "Nothing is fused here" in str(on_cpu(*TOWER))


@jax.custom_vjp
def clipped(y):
    return y


IMAGE, FILTER = array(64, 64, 64, 16), array(3, 3, 16, 16)
MISSES = {
    "over 3 axes": lambda x, w: jax.image.resize(x, (32, 96, 96, 8), "linear"),
    "which input is nearest": lambda x, w: jax.image.resize(x[:, :2], (64, 41, 64, 16), "nearest"),
    "lgamma is not among": lambda x, w: lax.lgamma(conv(x, w)),
    "has a custom_vjp": lambda x, w: clipped(conv(x, w)),
    "so small": lambda x, w: conv(jax.nn.silu(x[:1]), w),
    "tensor cores": lambda x, w: jax.nn.silu(conv(x, w, precision="highest")),
    "passes is faster": lambda x, w: conv(jnp.tanh(x), jnp.tile(w, 32)),
    "transposed layer": lambda x, w: jax.nn.silu(lax.conv_transpose(x, w, (2, 2), "SAME")),
}


@pytest.mark.parametrize("reason", MISSES)
def test_a_near_miss_has_its_own_reason_once(reason):
    clipped.defvjp(lambda y: (y, None), lambda _, dy: (dy.clip(-1, 1),))
    with jco.install():
        for function in (MISSES[reason], jco.optimize(MISSES[reason])):
            (miss,) = (each for each in on_cpu(function, IMAGE, FILTER).fusions if each.reason)
            assert reason in miss.reason


def test_a_norm_of_a_weight_is_no_fused_layer():
    def layers(x, w, matrix):
        y = jax.checkpoint(conv)(x, jax.nn.standardize(w, (0, 1, 2)))
        return y @ (matrix / jnp.linalg.norm(matrix, axis=1, keepdims=True)).T

    arrays = array(1, 4, 4, 256), array(3, 3, 256, 256), array(512, 256)
    fusions = on_cpu(jco.optimize(layers), *arrays).fusions
    assert [(each.pattern, bool(each.reason)) for each in fusions] == [("weight norm", True)] * 2
