"""install(): what it reaches, what it leaves, and that results stay lax's."""

import contextlib
import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest
from jax import lax
from jax.experimental import compute_on
from jax.interpreters import mlir

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.core import jax_internals
from jax_cudnn_ops.diagnostics import explain
from jax_cudnn_ops.ops.convolution.routes import wgmma

from support import (
    NHWC,
    assert_close,
    cuda_text,
    in_float64_on_cpu,
    installed,
    normal,
    python,
    with_gradients,
)
from support.fake_gpu import Engine, FakeGpu
from support.lax_arguments import random_convolution, random_pool

rng = np.random.default_rng(0)
X, W = normal(rng, (4, 8, 8, 8)), normal(rng, (3, 3, 8, 8)) / 8
ONES = (1, 1, 1, 1)


@pytest.fixture(autouse=True)
def _uninstalled_afterwards():
    yield
    jco.uninstall()


def causal(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), [(4, 0), (4, 0)], None, (2, 2), NHWC)


def dense(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC)


def pool(x, combine=lax.max, window=(1, 3, 3, 1), stride=(1, 2, 2, 1), padding="SAME", **more):
    identity = {lax.max: -np.inf, lax.min: np.inf, lax.add: 0.0}[combine]
    return lax.reduce_window(x, identity, combine, window, stride, padding, **more)


def calls(text):
    return text.count("custom_call @jax_cudnn_ops_")


def test_functions_jitted_earlier_follow_and_the_text_comes_back():
    step = jax.jit(
        jax.grad(
            lambda x, w: pool(pool(causal(x, w), stride=ONES), lax.add, stride=ONES).sum(), (0, 1)
        )
    )

    def text():
        return step.trace(X, W).lower(lowering_platforms=("cuda",)).as_text()

    before = text()
    for _ in range(2):
        jco.install()
        assert calls(text()) >= 6
        assert not any(op in text() for op in ("convolution(", "reduce_window", "and_scatter"))
    for _ in range(2):
        jco.uninstall()
        assert text() == before


def test_compiled_functions_and_eager_calls_follow(handlers):
    def runs_handlers(fn):
        before = handlers()
        jax.block_until_ready(fn(X, W))
        return handlers() > before

    functions = (jax.jit(causal), causal)
    for expected, change in ((False, jco.uninstall), (True, jco.install), (False, jco.uninstall)):
        change()
        assert [runs_handlers(fn) for fn in functions] == [expected] * 2


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    ("width", "kernel_us", "selection", "taken"),
    [
        # cuDNN takes 100 us, and a pass over the result 80.
        (32, 10, "autotune", 3),
        (32, 60, "autotune", 2),
        (32, 95, "autotune", 0),
        (32, 95, "heuristic", 2),
        (16, 95, "heuristic", 3),
    ],
)
def test_an_ordinary_layer_is_taken_where_that_wins(
    width, kernel_us, selection, taken, monkeypatch
):
    fake = FakeGpu(monkeypatch)
    fake.engines, fake.kernel = [Engine(100)], Engine(kernel_us)
    x = jax.ShapeDtypeStruct((6144 // width, 64, 64, width), "float32")
    w = jax.ShapeDtypeStruct((3, 3, width, width), "float32")
    with jco.install(), jco.options(selection=selection):
        text = cuda_text(with_gradients(dense), x, x, w)
    assert (text.count('kernel = "tensor_core'), calls(text)) == (taken, taken)
    assert text.count("stablehlo.convolution") == 3 - taken


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    ("dtype", "architecture", "taken"),
    [("float32", 90, 3), ("bfloat16", 90, 0), ("float32", 80, 0), ("float32", 100, 0)],
)
def test_a_wide_layer_is_taken_in_f32_on_hopper(dtype, architecture, taken, monkeypatch):
    fake = FakeGpu(monkeypatch)
    fake.gpu = dataclasses.replace(fake.gpu, architecture=architecture)
    monkeypatch.setattr(wgmma, "oldest_architecture", lambda: architecture)
    x, w = (jax.ShapeDtypeStruct(s, dtype) for s in ((48, 64, 64, 512), (3, 3, 512, 512)))
    with jco.install():
        text = cuda_text(with_gradients(dense), x, x, w)
    assert (text.count('kernel = "wgmma'), calls(text)) == (taken, taken)
    assert text.count("stablehlo.convolution") == 3 - taken
    assert not any(engine is not None for engine, _ in fake.timed)


def test_a_with_block_leaves_things_as_it_found_them():
    def is_installed():
        return bool(calls(cuda_text(causal, X, W)))

    with jco.install():
        with jco.install():
            assert is_installed()
        assert is_installed()
    assert not is_installed()
    with pytest.raises(ZeroDivisionError), jco.install():
        raise ZeroDivisionError
    assert not is_installed()


def test_it_reaches_every_thread_and_no_other_platform():
    texts = []
    with jco.install():
        thread = threading.Thread(target=lambda: texts.append(cuda_text(causal, X, W)))
        thread.start()
        thread.join()
        texts.append(jax.jit(causal).trace(X, W).lower(lowering_platforms=("cpu",)).as_text())
    assert list(map(calls, texts)) == [1, 0]


def test_it_starts_no_back_end():
    # Or jax.distributed.initialize() could not follow it.
    program = """
        import jax, jax_cudnn_ops as jco
        jco.install()
        jax.config.update("jax_num_cpu_devices", 3)
        print(jax.device_count("cpu"))
    """
    assert python(program) == "3\n"


@pytest.mark.parametrize(
    "move",
    [
        lambda patch: patch.delattr(mlir, "_platform_specific_lowerings"),
        lambda patch: patch.setattr(mlir, "_lowerings", {}),
        lambda patch: patch.setitem(jax_internals._PARAMETERS, "reduce_window_sum", {"padding"}),
    ],
)
def test_moved_internals_give_a_clear_error_and_change_nothing(move, monkeypatch):
    move(monkeypatch)
    with pytest.raises(RuntimeError, match=f"JAX {jax.__version__}, whose internals have moved"):
        jco.install()
    assert not calls(cuda_text(causal, X, W))
    assert calls(cuda_text(lambda x, w: nn.conv(x, w.T), X, W)) == 1


def block(x, w):
    return jnp.tanh(pool(causal(x, w), stride=ONES))


@jax.custom_vjp
def with_own_vjp(x, w):
    return block(x, w)


with_own_vjp.defvjp(lambda *a: (block(*a), a), lambda a, g: jax.vjp(block, *a)[1](g))


PLACES = {
    "jit": jax.jit(block),
    "scan": lambda x, w: lax.scan(lambda x, _: (block(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x.sum() < 1e9, block, lambda x, w: x, x, w),
    "remat": jax.checkpoint(block),
    "custom_vjp": with_own_vjp,
    "vmap": lambda x, w: jax.vmap(lambda x: block(x[None], w)[0])(x),
    "vmap of kernels": lambda x, w: jax.vmap(block, (None, 0))(x, jnp.stack([w, -w])).sum(0),
    "vmap of grad": lambda x, w: jax.vmap(
        lambda x: jax.grad(lambda w: jnp.sum(causal(x[None], w) ** 2))(w)
    )(x),
}


@pytest.mark.parametrize("place", PLACES)
def test_it_reaches_inside_transformations(place, handlers):
    fn = with_gradients(PLACES[place])
    arguments = normal(rng, jax.eval_shape(PLACES[place], X, W).shape), X, W
    assert_close(installed(handlers, fn, *arguments), in_float64_on_cpu(fn, *arguments))


def test_it_reaches_inside_while(handlers):
    def fn(x, w):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, block(c[1], w)), (0, x))[1]

    assert_close(installed(handlers, fn, X, W), in_float64_on_cpu(fn, X, W))


@pytest.mark.parametrize("seed", range(8))
def test_any_convolution_keeps_two_orders_of_derivatives(seed, handlers):
    rng = np.random.default_rng([6, seed])
    lhs, rhs, arguments = random_convolution(rng)
    conv = functools.partial(lax.conv_general_dilated, **arguments)
    x, w = normal(rng, lhs), normal(rng, rhs)
    operands = normal(rng, jax.eval_shape(conv, x, w).shape), x, w
    once = with_gradients(conv)

    def twice(*operands):
        results, pullback = jax.vjp(once, *operands)
        return results, pullback(results)

    actual = installed(handlers, twice, *operands, left=None, selection="heuristic")
    assert_close(actual, in_float64_on_cpu(twice, *operands))


@pytest.mark.parametrize("seed", range(8))
def test_any_pool_keeps_its_values_and_gradients(seed, handlers):
    rng = np.random.default_rng([7, seed])
    shape, arguments = random_pool(rng)
    x = np.round(normal(rng, shape))  # Rounded, for ties.
    fn = with_gradients(lambda x: lax.reduce_window(x, *arguments))
    dy = normal(rng, jax.eval_shape(lambda: lax.reduce_window(x, *arguments)).shape)
    actual = installed(
        handlers, fn, dy, x, left=None if lax.add in arguments else 0, selection="heuristic"
    )
    assert_close(actual, in_float64_on_cpu(fn, dy, x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_maximum_treats_nan_ties_and_padding_as_lax_does(dtype, handlers):
    x = jnp.array([[0, np.nan, 0, 1, -np.inf, -np.inf], [2, 1, 1, 1, -np.inf, -np.inf]], dtype)
    fn = with_gradients(lambda x: pool(x, lax.max, (2, 2), (2, 2), "VALID"))
    y, dx = installed(handlers, fn, jnp.ones((1, 3), dtype), x)
    np.testing.assert_array_equal(y.astype(float), [[np.nan, 1, -np.inf]])
    np.testing.assert_array_equal(dx, [[0, 0, 0, 1, 1, 0], [1, 0, 0, 0, 0, 0]])

    x = np.random.default_rng(0).choice([np.nan, -np.inf, -np.inf, 0, 1], (2, 8, 8, 4))
    arguments = jnp.ones((2, 4, 4, 4), dtype), jnp.asarray(x, dtype)
    fn = with_gradients(lambda x: pool(x, padding=[(0, 0), (1, 1), (1, 1), (0, 0)]))
    assert_close(installed(handlers, fn, *arguments), in_float64_on_cpu(fn, *arguments))


@pytest.mark.parametrize("way", ["install", "optimize"])
@pytest.mark.parametrize("stride", [ONES, (1, 2, 2, 1)])
def test_a_maximum_and_its_gradient_share_one_search(handlers, stride, way):
    layer = functools.partial(pool, stride=stride)
    step = jax.jit(with_gradients(jco.optimize(layer) if way == "optimize" else layer))
    with jco.install() if way == "install" else contextlib.nullcontext():
        text = step.lower(jax.eval_shape(layer, X), X).compile().as_text()
    assert text.count('custom_call_target="jax_cudnn_ops') == 2
    assert " reduce-window(" not in text


def test_only_the_maximum_whose_gradient_is_taken_leaves_xla():
    def loss(x):
        return pool(x).sum() + pool(lax.stop_gradient(x), window=(1, 2, 2, 1)).sum()

    with jco.install():
        report = jco.explain(jax.value_and_grad(loss), X)
    rows = report.preview or report
    forward = {r.problem.window: r.route for r in rows if r.problem.kind == "forward"}
    assert forward == {(3, 3): "kernel", (2, 2): "reference"}


LEFT = {
    "ordinary layer": lambda x: dense(x, W),
    "floats of one type": lambda x: lax.conv_general_dilated(
        x.astype("bfloat16"), x.astype("bfloat16"), (2, 2), "SAME", preferred_element_type="float32"
    ),
    "global pool": lambda x: pool(x, lax.max, (1, 8, 8, 1), padding="VALID"),
    "running sums": lambda x: pool(
        x, lax.add, (1, 8, 1, 1), (1,) * 4, [(0, 0), (7, 0), (0, 0), (0, 0)]
    ),
    "barely overlap": pool,
    "minima and sums of floats": lambda x: lax.reduce_window(
        x.astype("int32"), np.int32(0), lax.add, (1, 3, 3, 1), ONES, "SAME"
    ),
    "negative padding": lambda x: pool(x, lax.add, padding=[(0, 0), (-1, 0), (0, 0), (0, 0)]),
    "up to 3 spatial axes": lambda x: pool(x, lax.max, (2, 2, 2, 2), ONES),
}


@pytest.fixture
def on_cuda(monkeypatch):
    """`explain` answers as it would on a GPU."""
    monkeypatch.setattr(explain, "_platform_of", lambda devices: "gpu")


@pytest.mark.usefixtures("on_cuda")
@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_to_xla_lowers_as_before_and_says_why(reason):
    before = cuda_text(LEFT[reason], X)
    with jco.install(), jco.options(strict=True):
        assert cuda_text(LEFT[reason], X) == before
        (row,) = jco.explain(LEFT[reason], X)
    assert (row.route, row.time_us) == ("reference", None)
    assert reason in row.reason


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: dense(x, W),
        lambda x: lax.conv_general_dilated(x, W, (2, 2), [(1, 1)] * 2, dimension_numbers=NHWC),
        lambda x: jnp.cumsum(x, 1),
        lambda x: jnp.cumsum(jnp.tile(x, 64), -1),
        lambda x: lax.cumsum(x, 2, reverse=True),
        lambda x: lax.cummax(x, 1),
    ],
)
def test_gradients_of_what_is_left_stay_too(fn):
    step = jax.value_and_grad(lambda x: jnp.sum(fn(x) ** 2))
    before = cuda_text(step, X)
    with jco.install():
        assert cuda_text(step, X) == before


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(
    ("convolve", "shapes"),
    [(jnp.convolve, [(300,), (37,)]), (jax.scipy.signal.convolve, [(20, 31), (5, 4)])],
)
def test_signal_convolutions_stay_exact(convolve, shapes, mode, handlers):
    # These need 12 bits, which is one more than TF32 keeps.
    x = np.random.default_rng(0).integers(2048, 4096, shapes[0]).astype("float32")
    w = np.random.default_rng(1).integers(-4, 5, shapes[1]).astype("float32")
    fn = functools.partial(convolve, mode=mode)
    np.testing.assert_array_equal(installed(handlers, fn, x, w), in_float64_on_cpu(fn, x, w))


def test_float64_outlives_the_scope_that_enabled_it(handlers):
    def fn(x, w):
        with jax.enable_x64(True):
            sums = jnp.convolve(x.astype("float64"), w.astype("float64"), "valid")
            return (sums - 2.0**40).astype("float32")

    with jax.enable_x64(False):
        actual = installed(handlers, fn, np.float32([2**40, 1, 2**40]), np.float32([1, 1]))
    np.testing.assert_array_equal(actual, [1, 1])


def test_operands_in_host_memory_stay_with_xla():
    def fn(x, w):
        return causal(*jax.device_put((x, w), jax.memory.Space.Host))

    with jco.install():
        assert not calls(cuda_text(fn, X, W))


@pytest.mark.usefixtures("on_cuda")
def test_what_computes_on_the_host_stays_there_and_is_listed_so():
    def layers(x, w):
        return jax.jit(nn.max_pool, static_argnums=1)(causal(x, w), 2)

    decorate = getattr(compute_on, "compute_on2", compute_on.compute_on)
    fn = decorate(layers, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    with jco.install():
        assert (calls(cuda_text(layers, X, W)), calls(cuda_text(fn, X, W))) == (2, 0)
        assert [row.reason for row in jco.explain(fn, X, W)] == ["it runs on cpu, not CUDA"] * 2


@pytest.mark.usefixtures("on_cuda")
def test_a_complex_convolution_is_taken_as_three_real_ones(handlers):
    x, w = np.complex128(X + 1j * X[::-1]), np.complex128(W - 2j * W[::-1])
    actual, expected = installed(handlers, causal, x, w), jax.jit(causal)(x, w)
    assert_close([actual.real, actual.imag], [expected.real, expected.imag])
    with jco.install():
        assert "three real convolutions" in jco.explain(causal, x, w)[0].reason


def test_a_symbolic_window_stays_with_xla():
    def fn(x, other):
        n = other.shape[0]
        return pool(x, lax.add, (1, 1, 1, n), ONES, [(0, 0)] * 3 + [(n - 1, 0)])

    other = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    with jco.install():
        assert not calls(jax.export.export(jax.jit(fn), platforms=["cuda"])(X, other).mlir_module())


def test_the_reference_route_is_not_taken_back():
    def fn(x, w):
        with jco.options(route="reference"):
            return nn.max_pool(nn.conv(x, w.T, dilation=2), 3, 1)

    with jco.install():
        assert not calls(cuda_text(fn, X, W))
        with jco.options(route="reference"):
            assert not calls(cuda_text(causal, X, W))


@pytest.mark.usefixtures("on_cuda", "empty_cache")
def test_explain_lists_every_pass_with_its_route_and_time(monkeypatch):
    FakeGpu(monkeypatch)
    step = jax.grad(lambda x, w: causal(causal(dense(x, w), w), w).sum(), (0, 1))
    arrays = X.astype("bfloat16"), W.astype("bfloat16")
    assert {row.reason for row in jco.explain(step, *arrays)} == {"install() is not in force"}
    with jco.install(), jco.options(route="cudnn"):
        rows = [(row.op, row.route, row.time_us) for row in jco.explain(step, *arrays)]
    ours = [("conv", "cudnn", 10)] * 4 + [("conv_kernel_gradient", "cudnn", 10)] * 2
    left = [("conv", "reference", None)] * 2 + [("conv_kernel_gradient", "reference", None)]
    assert sorted(rows, key=str) == sorted(ours + left, key=str)


@pytest.mark.usefixtures("on_cuda")
def test_explain_lists_a_pools_passes():
    def passes(x):
        return jax.grad(lambda x: pool(x, stride=ONES).sum())(x), jax.jvp(pool, (x,), (x,))

    with jco.install():
        rows = {(row.op, row.route) for row in jco.explain(passes, X)}
    assert rows == {
        ("max_pool", "kernel"),
        ("max_pool", "reference"),
        ("max_pool_gradient", "kernel"),
        ("max_pool_tangent", "reference"),
    }


@pytest.mark.parametrize("numbers", [NHWC, ("NCHW", "OIHW", "NCHW"), ("NHWC", "OHWI", "NHWC")])
@pytest.mark.parametrize("transposed", [False, True])
def test_gradient_passes_are_read_as_the_layer_that_they_belong_to(numbers, transposed):
    # The feature maps are smaller than the filter, so only the dimension numbers tell them apart.
    sizes = {"N": 2, "C": 12, "H": 3, "W": 3}, {"O": 12, "I": 4, "H": 5, "W": 5}
    x, w = (np.ones([size[a] for a in axes]) for size, axes in zip(sizes, numbers))
    stride, spread = ((1, 1), (2, 2)) if transposed else ((2, 2), (1, 1))

    def loss(x, w):
        return lax.conv_general_dilated(x, w, stride, [(2, 2)] * 2, spread, None, numbers, 3).sum()

    problems = [row.problem for row in jco.explain(jax.grad(loss, (0, 1)), x, w)]
    assert sorted(p.kind for p in problems) == ["forward", "input_gradient", "kernel_gradient"]
    assert {(p.batch, p.groups, p.window, p.stride, p.low, p.channels_last) for p in problems} == {
        (2, 3, (5, 5), (2, 2), (2, 2), numbers[0] == "NHWC")
    }
