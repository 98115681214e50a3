"""Programs: how they are read and differentiated, and what a kernel makes of each primitive."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Slicing
from jax_cudnn_ops.ops.convolution.routes import direct
from jax_cudnn_ops.pointwise.activations import program_of, words
from jax_cudnn_ops.pointwise.derivative import all_moving, pullback, what_to_save
from jax_cudnn_ops.pointwise.evaluation import evaluate
from jax_cudnn_ops.pointwise.probing import keeps_zero
from jax_cudnn_ops.pointwise.program import ARITIES, Builder, Extent, Port
from jax_cudnn_ops.pointwise.tracing import NotPointwiseError, read_function
from jax_cudnn_ops.tuning.choice import Choice

from support import handlers
from support.convolution_classes import layer

VALUES = [
    0,
    1,
    -1,
    0.3,
    -0.01,
    2.5,
    -6,
    3,
    40,
    -90,
    1e-20,
    12345.678,
    -3e16,
    3e18,
    np.inf,
    -np.inf,
    np.nan,
]


@jax.custom_jvp
def rounded_straight_through(x):
    return jnp.floor(x + 0.5)


rounded_straight_through.defjvps(lambda dx, y, x: dx * jnp.cos(y - x))


def assert_a_kernel_computes(names, arrays):
    dtype, rng = arrays[0].dtype.name, np.random.default_rng(0)
    arrays = [each.reshape(1, 1, -1) for each in arrays]
    size, port = arrays[0].shape[2:], Port(Extent.FULL, dtype)
    shape = {"image": size, "output": size, "batch": 1}
    bare = layer(rng, 1, 1, 1, (1,), dtypes=[dtype], channels_last=False, **shape)
    builder = Builder()
    inputs = [builder.input(), *map(builder.input, [port] * len(arrays))]
    outputs = [builder.add(name, *inputs[1 : 1 + ARITIES[name]]) for name in names]
    program = builder.with_inputs(inputs, [inputs[0], *outputs], [port] * len(names))
    problem = dataclasses.replace(bare, epilogue=program)
    settings = min(direct.ROUTE.propose(problem, Options(), None), key=lambda s: s["TILE"])
    choice = Choice("kernel", "", (), {"workspace": 0, **settings})
    run = jax.jit(functools.partial(choice.run, problem, Options(), Slicing()))
    with handlers() as runs:
        before = runs()
        _, *actual = jax.device_get(run(arrays[0], np.ones((1, 1, 1), dtype), *arrays))
        assert runs() > before
    with jax.default_device(jax.devices("cpu")[0]), np.errstate(over="ignore"):
        _, *exact = evaluate(program, *(jnp.asarray(a, "float64") for a in (arrays[0], *arrays)))
        for name, got, wanted in zip(names, actual, exact, strict=True):
            # Near their zeros, sine and cosine have only an absolute accuracy.
            least = 3e-7 if name in ("sin", "cos") else 1e-37
            bounds = (1e-5, least) if dtype == "float32" else (1e-12, 1e-300)
            np.testing.assert_allclose(got, np.asarray(wanted).astype(dtype), *bounds, True, name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("start", range(1, len(ARITIES), 20))
def test_a_kernel_computes_each_primitive_as_lax_does(start, dtype):
    names = list(ARITIES)[start : start + 20]
    for some in (names[:7], names[7:14], names[14:]):
        assert_a_kernel_computes(some, np.array(np.meshgrid(*[VALUES] * 3), dtype))


def test_sine_and_cosine_are_right_at_every_exponent():
    fractions = np.random.default_rng(0).uniform(-2, 2, (64, 1))
    assert_a_kernel_computes(["sin", "cos"], [np.float32(fractions * 2.0 ** np.arange(-30, 128))])


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.relu,
        lambda x: jnp.maximum(x, 0),
        lambda x: jnp.where(x > 0, x, 0.1 * x),
        jax.nn.leaky_relu,
        jax.nn.hard_swish,
        jax.nn.hard_tanh,
        jax.nn.softplus,
        jax.nn.celu,
        jnp.abs,
        lambda x: lax.clamp(-1.0, x, 3.0) ** 3 + lax.stop_gradient(x),
        rounded_straight_through,
    ],
)
def test_kinks_and_rules_are_the_users_to_second_order(function):
    program, x = program_of(function), jnp.array([-3, -1, -0.4, 0, 0.7, 1, 3, 6.0])

    def derivatives(function):
        return [
            jax.vmap(f)(x) for f in (function, jax.grad(function), jax.grad(jax.grad(function)))
        ]

    expected = jax.jit(lambda: derivatives(function))()
    actual = jax.jit(lambda: derivatives(lambda x: evaluate(program, x)[0]))()
    np.testing.assert_allclose(actual, expected, 1e-14)
    np.testing.assert_allclose(
        evaluate(pullback(program, ()), jnp.ones(8), x)[0], expected[1], 1e-14
    )


def with_operands(function, *extents):
    builder = Builder()
    inputs = [builder.input(), *(builder.input(Port(each, "float32")) for each in extents)]
    return builder.finish(inputs[0], read_function(builder, function, inputs))[0]


def test_the_order_of_a_sums_terms_does_not_matter():
    first = with_operands(lambda x, b, r: jnp.maximum(x + b + r, 0), Extent.CHANNEL, Extent.FULL)
    second = with_operands(lambda x, r, b: jnp.maximum(0, r + (b + x)), Extent.FULL, Extent.CHANNEL)
    assert first == second
    assert words(first) == ["bias", "residual", "relu"]


@pytest.mark.parametrize(
    ("function", "needs"),
    [
        (lambda x, a: 2 * (x - a), None),
        (lambda x, a: jax.nn.relu(x + a), "result"),
        (lambda x, a: jax.nn.relu6(x + a), "result"),
        (lambda x, a: jax.nn.leaky_relu(x + a), "result"),
        # These have another slope at their result, at some argument.
        (lambda x, a: jax.nn.leaky_relu(x + a, -0.1), "more"),
        (lambda x, a: jnp.maximum(x + a, 0), "more"),
        (lambda x, a: jnp.where(x + a > 0.123, x + a, 1), "more"),
        (lambda x, a: jax.nn.relu(x) + a, "more"),
        (lambda x, a: x * a, "more"),
    ],
)
def test_what_the_derivative_needs(function, needs):
    program = with_operands(function, Extent.CHANNEL)
    saved = what_to_save(program, all_moving(program), "float32")
    assert (saved.is_needed, saved.is_result) == (needs is not None, needs == "result")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_result_serves_where_rounding_keeps_its_slope(dtype):
    functions = jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu
    found = [what_to_save(program_of(each), (), dtype).is_result for each in functions]
    assert found == [True, True, dtype == "bfloat16"]


def test_which_programs_keep_zero():
    functions = jax.nn.gelu, jax.nn.mish, jax.nn.sigmoid, lambda x: x / x, lambda x: x * jnp.log(x)
    assert [keeps_zero(program_of(each)) for each in functions] == [True, True, False, False, False]


@pytest.mark.parametrize(
    "function",
    [
        lax.lgamma,
        lambda x: x.astype(int).astype(float),
        lambda x: x.astype("float32").astype(float),
    ],
)
def test_what_the_table_lacks_is_refused(function):
    with pytest.raises(NotPointwiseError):
        program_of(function)
