"""The primitives under JAX's transformations."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

import jax_cudnn_ops as jco
from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops import nn

from support import ON_GPU, assert_close, handlers, in_float64_on_cpu, normal, run, with_gradients

X, W = (2, 4, 7), (6, 2, 3)


def grouped(module, x, w):
    return module.conv_general_dilated(x, w, (2,), [(1, 2)], feature_group_count=2)


def input_gradient(module, y, w):
    return jax.linear_transpose(lambda x: grouped(module, x, w), np.zeros(X))(y)[0]


def kernel_gradient(module, x, y):
    return jax.linear_transpose(lambda w: grouped(module, x, w), np.zeros(W))(y)[0]


KINDS = {
    "forward": (grouped, X, W),
    "input_gradient": (input_gradient, (2, 6, 4), W),
    "kernel_gradient": (kernel_gradient, X, (2, 6, 4)),
}


def compare(build, *shapes):
    rng = np.random.default_rng(0)
    arrays = [normal(rng, shape) for shape in shapes]
    assert_close(run(build(jco), *arrays), in_float64_on_cpu(build(lax), *arrays))


def check_second_order(fn, *shapes, **options):
    rng = np.random.default_rng(0)
    with handlers() as runs, jco.options(**options):
        before = runs()
        check_grads(jax.jit(fn), [normal(rng, s) for s in shapes], 2, ("fwd", "rev"), eps=1e-5)
        return runs() > before


@pytest.mark.parametrize(
    ("shapes", "arguments"),
    [
        ((X, W), {"window_strides": (2,), "padding": [(1, 2)], "feature_group_count": 2}),
        (((2, 3, 6, 5), (4, 3, 3, 2)), {"window_strides": (1, 2), "padding": "SAME"}),
        (
            ((4, 2, 5), (6, 2, 2)),
            {"window_strides": (1,), "padding": [(-1, 3)], "batch_group_count": 2},
        ),
        (
            ((1, 2, 3, 4, 3), (3, 2, 2, 2, 2)),
            {"window_strides": (1, 1, 2), "padding": [(1, 1)] * 3, "lhs_dilation": (2, 1, 1)},
        ),
    ],
)
def test_convolution_derivatives_to_second_order(shapes, arguments):
    conv = functools.partial(jco.conv_general_dilated, **arguments)
    assert check_second_order(conv, *shapes, strict=True)


LAYERS = {
    "conv": (
        lambda *a: nn.conv(*a[:3], residual=a[3], activation="tanh"),
        X,
        (3, 4, 3),
        3,
        (2, 3, 5),
    ),
    "conv_relu": (lambda *a: nn.conv(*a, padding="same", activation="relu"), X, (3, 4, 2), 3),
    "conv_transpose": (lambda *a: nn.conv_transpose(*a, 2, 1, 1, 2), X, (4, 3, 3), 6),
    "max_pool": (lambda x: nn.max_pool(x, 3, 2, 1) ** 2, (2, 3, 6, 5)),
    "max_pool_indices": (lambda x: nn.max_pool(x, 2, 1, return_indices=True)[0] ** 2, X),
    "avg_pool": (lambda x: nn.avg_pool(x, 3, 2, 1, count_include_pad=False) ** 2, (2, 3, 6, 5)),
    "adaptive": (lambda x: nn.adaptive_avg_pool(x, 3) * nn.adaptive_max_pool(x, 3), X),
    "max_unpool": (lambda x: nn.max_unpool(*nn.max_pool(x, 2, return_indices=True), 2) ** 2, X),
    "lrn": (lambda x: nn.local_response_norm(x, 3, alpha=0.5), X),
    "even_lrn": (lambda x: nn.local_response_norm(x, 2, alpha=0.5, channels_last=True), X),
    "softmax": (lambda x: nn.softmax(x, 1), (2, 3, 32)),
    "log_softmax": (lambda x: nn.log_softmax(x, 0), (3, 32)),
    "activations": (lambda x: nn.relu(x) * nn.sigmoid(x) * nn.tanh(x), X),
}


@pytest.mark.parametrize("route", ["auto", "cudnn"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_derivatives_to_second_order(name, route):
    by_xla = {("activations", "auto"), ("even_lrn", "auto"), ("adaptive", "cudnn")}
    by_xla |= {("max_pool_indices", "cudnn"), ("max_unpool", "cudnn")}
    ran = check_second_order(*LAYERS[name], route=route, selection="heuristic")
    assert ran == ((name, route) not in by_xla)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0), (2, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_vmap_folds_into_one_call(kind, in_axes):
    fn, *shapes = KINDS[kind]
    shapes = [s if axis is None else (*s[:axis], 3, *s[axis:]) for s, axis in zip(shapes, in_axes)]
    compare(lambda module: jax.vmap(functools.partial(fn, module), in_axes), *shapes)
    mapped = jax.vmap(functools.partial(fn, jco), in_axes)
    assert len(jco.explain(mapped, *map(np.zeros, shapes))) == 1


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("kind", KINDS)
def test_vmap_over_nothing(kind, in_axes):
    fn, *shapes = KINDS[kind]
    arrays = [np.ones(s if axis is None else (0, *s)) for s, axis in zip(shapes, in_axes)]
    one = fn(jco, *map(np.ones, shapes))
    assert jax.vmap(functools.partial(fn, jco), in_axes)(*arrays).shape == (0, *one.shape)


@pytest.mark.parametrize("name", LAYERS)
def test_vmap_of_a_layer_and_its_gradients_is_a_loop(name):
    fn, *shapes = LAYERS[name]
    rng = np.random.default_rng(0)
    arrays = [normal(rng, shape) for shape in shapes]
    arrays.insert(0, normal(rng, jax.eval_shape(fn, *arrays).shape))
    whole = jax.jit(with_gradients(fn))
    with jco.options(selection="heuristic"):
        for at, array in enumerate(arrays):
            before, after, stack = arrays[:at], arrays[at + 1 :], normal(rng, (*array.shape, 2))
            in_axes = [-1 if i == at else None for i in range(len(arrays))]
            looped = [whole(*before, stack[..., i], *after) for i in range(2)]
            mapped = jax.vmap(whole, in_axes)(*before, stack, *after)
            assert_close(mapped, [np.stack(parts) for parts in zip(*looped)])


def test_nested_vmap():
    def build(module):
        return jax.vmap(jax.vmap(functools.partial(grouped, module), (0, None)), (None, 0))

    compare(build, (3, *X), (2, *W))


def test_per_example_gradients():
    def build(module):
        return jax.vmap(jax.grad(lambda w, x: jnp.sum(grouped(module, x[None], w) ** 2)), (None, 0))

    compare(build, W, X)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_jacobians(derivative):
    compare(lambda m: derivative(lambda x, w: jnp.sin(grouped(m, x, w)).sum(0), (0, 1)), X, W)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_jacobians_through_max_pool(derivative):
    x = normal(np.random.default_rng(0), (1, 2, 6))
    theirs = derivative(lambda x: x.reshape(1, 2, 3, 2).max(-1) ** 3)
    assert_close(run(derivative(lambda x: nn.max_pool(x, 2) ** 3), x), in_float64_on_cpu(theirs, x))


def test_scan_and_remat():
    def build(module):
        @jax.checkpoint
        def layer(x, w):
            return jnp.tanh(module.conv_general_dilated(x, w, (1,), "SAME")), None

        return jax.grad(lambda x, ws: lax.scan(layer, x, ws)[0].sum(), (0, 1))

    compare(build, X, (3, 4, 4, 3))


@pytest.mark.parametrize("jit_disabled", [False, True])
def test_eager_calls(jit_disabled):
    rng = np.random.default_rng(0)
    arrays = normal(rng, (2, 6, 4)), normal(rng, X), normal(rng, W)
    before = extension.execution_count()
    with jco.options(strict=True), jax.disable_jit(jit_disabled):
        actual = jax.device_get(with_gradients(functools.partial(grouped, jco))(*arrays))
    assert extension.execution_count() - before == 3 * ON_GPU
    assert_close(
        actual, in_float64_on_cpu(with_gradients(functools.partial(grouped, lax)), *arrays)
    )


@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn])
def test_debug_nans_names_the_primitive(transform):
    x = jnp.full((1, 1, 2), np.inf)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"nan.*jco_conv_forward"):
        transform(nn.conv)(x, np.array([[[1.0, -1.0]]]))


def test_threads_get_the_single_threaded_results(handlers):
    def work(number):
        rng = np.random.default_rng(number)
        x, w = normal(rng, (2, 4, 20 + number % 3)), normal(rng, W)
        for _ in range(3):
            actual = jax.device_get(jax.jit(lambda x, w: grouped(jco, x, w))(x, w))
            assert_close(actual, in_float64_on_cpu(functools.partial(grouped, lax), x, w))

    before = handlers()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert handlers() - before == 8 * 3
