"""`optimize` fuses any elementwise expression, and the norms, into convolutions."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_ops as jco
from jax_cudnn_ops.fusion.fusions import listening

from support import (
    NHWC,
    assert_close,
    crossed,
    fused,
    in_float64_on_cpu,
    normal,
    pick,
    run,
    with_gradients,
)
from support.forcing import fusing_at_any_size, on_own_kernels
from support.fused_layers import assert_right, conv, exact_in_tf32, large_operations, norm
from support.programs import BINARY, UNARY

IMAGE, ROW, EACH = (2, 6, 5, 8), (8,), (2, 1, 1, 8)
KEPT = np.random.default_rng(1).random(IMAGE) < 0.7
# Each with the shapes of its learned parameters.
EXPRESSIONS = {
    "hard_swish": (jax.nn.hard_swish,),
    "mish": (jax.nn.mish,),
    "quick_gelu": (lambda x: x * jax.nn.sigmoid(1.702 * x),),
    "prelu": (lambda x, a: jnp.where(x >= 0, x, a * x), ROW),
    "shared_prelu": (lambda x, a: jnp.where(x >= 0, x, a * x), ()),
    "snake": (lambda x, a: x + jnp.sin((2 + a * a) * x) ** 2 / (2 + a * a), ROW),
    "film": (lambda x, scale, shift: jax.nn.silu(x * (1 + scale) + shift), EACH, EACH),
    "squeeze_excite": (lambda x, gate: x * jax.nn.sigmoid(gate), EACH),
    "dropout": (lambda x: jnp.where(KEPT, jax.nn.gelu(x) / 0.7, 0),),
    "late_residual": (lambda x, skip: jax.nn.relu(x) + skip, IMAGE),
    "inference_norm": (lambda x, m, a, b: jax.nn.relu((x - m) * a + b), ROW, ROW, ROW),
    "not_zero_at_zero": (jax.nn.softplus,),
}


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(("name", "groups"), crossed(EXPRESSIONS, [1, 1, 8]))
def test_an_expression_fuses_with_its_gradients(name, groups, side):
    expression, *shapes = EXPRESSIONS[name]

    def layer(x, w, *parameters):
        convolve = functools.partial(lax.conv_general_dilated, feature_group_count=groups)
        x = expression(x, *parameters) if side == "before" else x
        y = convolve(x, w / 8, (1, 1), "SAME", dimension_numbers=NHWC)
        return y if side == "before" else expression(y, *parameters)

    arrays = exact_in_tf32(np.random.default_rng(0), IMAGE, IMAGE, (3, 2, 8 // groups, 8), *shapes)
    operations = assert_right(layer, arrays)
    if (groups, side, EACH) != (8, "after", *shapes[:1]):  # That kernel has no sums by sample.
        assert set(operations) <= {
            "jco_conv_fused",
            "jco_conv_input_gradient",
            "jco_conv_kernel_gradient",
        }
        assert sum(operations.values()) == 3


@pytest.mark.parametrize(
    ("dtype", "scale", "expression"),
    [
        ("bfloat16", 1, lambda y: jnp.sin(y + 999)),
        ("float16", 1, lambda y: jnp.log1p(jnp.square(y * 32768)) / 32),
        ("bfloat16", 1, lambda y: jnp.where(y < 0.7, y, 0.7)),
        ("float16", 2.0**-13, lambda y: jax.nn.leaky_relu(y, 2.0**-12)),
    ],
)
def test_the_derivative_reads_nothing_that_16_bits_would_spoil(dtype, scale, expression):
    def layer(x, w):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC)
        return expression(y.astype(jnp.promote_types(y.dtype, "float32"))).astype(y.dtype)

    rng = np.random.default_rng(0)
    dy, x, w = (rng.integers(-2, 3, shape) / 2 for shape in (IMAGE, IMAGE, (3, 2, 8, 8)))
    arrays = [each.astype(jnp.dtype(dtype)) for each in (dy, x * scale, w)]
    step = with_gradients(jco.optimize(layer))
    with fusing_at_any_size(), on_own_kernels():
        assert fused(jco.optimize(layer), *arrays[1:])
        actual = run(step, *arrays)
    assert_close(actual[1:], in_float64_on_cpu(with_gradients(layer), *arrays)[1:])


@pytest.mark.parametrize("stop", [lax.stop_gradient, jnp.sign, lambda y: (y > 0).astype(y.dtype)])
def test_no_gradient_is_computed_before_an_expression_that_stops_it(stop):
    def layers(x, frozen, w):
        y = jax.nn.silu(conv(x, frozen))
        return conv(stop(jnp.tanh(y)), w) + stop(jax.nn.standardize(conv(x, frozen), (1, 2)))

    arrays = exact_in_tf32(np.random.default_rng(0), IMAGE, IMAGE, *[(3, 3, 8, 8)] * 2)
    with fusing_at_any_size():
        report = jco.explain(with_gradients(jco.optimize(layers)), *arrays)
    assert [row.op for row in report if "gradient" in row.op] == ["conv_kernel_gradient"]


def chain(kind, layout, x, w1, w2, w3, weight, bias):
    """An inverted residual's layers: 1x1, depthwise, 1x1."""
    for w, groups in ((w1, 1), (w2, 8)):
        x = jax.nn.silu(norm(kind, conv(x, w, groups, layout), weight, bias, layout.index("C")))
    return conv(x, w3, 1, layout)


def chain_arrays(layout="NHWC", dtype="float32", batch=(2,)):
    rng, image = np.random.default_rng(0), (*batch, *((8, 6, 5) if layout == "NCHW" else IMAGE[1:]))
    shapes = image, image, (1, 1, 8, 8), (3, 3, 1, 8), (1, 1, 8, 8), ROW, ROW
    return [normal(rng, shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("kind", "layout"), crossed(["batch", "group", "instance"], ["NHWC", "NCHW"])
)
def test_a_norm_between_convolutions_has_no_pass_of_its_own(kind, layout):
    layers, arrays = functools.partial(chain, kind, layout), chain_arrays(layout)
    assert assert_right(layers, arrays, "bfloat16") == {"jco_conv_fused": 9}
    with fusing_at_any_size():
        assert fused(jco.optimize(layers), *arrays[1:]) == [
            *["norm + silu"] * 2,
            "convolution + moments",
            "norm + silu + convolution",
            "norm + silu + convolution",
        ]


@pytest.mark.parametrize("kind", ["batch", "group"])
@pytest.mark.parametrize("is_inside", [True, False])
def test_nor_under_vmap(kind, is_inside):
    layers, arrays = functools.partial(chain, kind, "NHWC"), chain_arrays("NHWC", "float64", (3, 2))
    mapped = functools.partial(jax.vmap, in_axes=(0, *[None] * 5))
    step = with_gradients(
        jco.optimize(mapped(layers)) if is_inside else mapped(jco.optimize(layers))
    )
    with fusing_at_any_size():
        assert large_operations(step, *arrays) == {"jco_conv_fused": 9}
        assert_close(jax.jit(step)(*arrays), jax.jit(with_gradients(mapped(layers)))(*arrays))


def test_a_fused_chain_has_both_modes_and_second_order():
    _, *arrays = chain_arrays("NHWC", "float64")

    def transformed(layers):
        def loss(*arrays):
            return jnp.sin(jax.checkpoint(layers)(*arrays)).sum()

        gradient, (y, pullback) = jax.grad(loss, (0, 2, 4)), jax.vjp(layers, *arrays)
        return (
            jax.jvp(layers, arrays, arrays),
            jax.jvp(gradient, arrays, arrays),
            jax.grad(lambda *given: sum(jnp.square(g).sum() for g in gradient(*given)))(*arrays),
            jax.linear_transpose(pullback, y)(tuple(arrays)),
            jax.vmap(gradient, (0, *[None] * 5))(arrays[0][:, None], *arrays[1:]),
        )

    def layers(x, w1, w2, w3, weight, bias):
        return conv(jax.nn.silu(norm("batch", conv(x, w1), weight, bias, 3)), w2, 8)

    with fusing_at_any_size():
        actual = jax.jit(lambda: transformed(jco.optimize(layers)))()
    assert_close(actual, jax.jit(lambda: transformed(layers))(), "float32")


@pytest.mark.parametrize("groups", [1, 8])
def test_the_variance_is_safe_at_a_large_mean(groups):
    def layers(x, w, bias):
        y = conv(x, w, groups) + bias
        return conv(jax.nn.relu(norm("instance", y, bias / bias, 0 * bias, 3)), w, groups)

    x, w = exact_in_tf32(np.random.default_rng(0), (2, 20, 21, 8), (1, 1, 8 // groups, 8))
    arrays = x, np.sign(w), np.full(8, 1e4, "float32")
    with fusing_at_any_size(), on_own_kernels():
        assert large_operations(jco.optimize(layers), *arrays) == {"jco_conv_fused": 2}
        actual = run(jco.optimize(layers), *arrays)
    assert_close(actual, in_float64_on_cpu(layers, *arrays), "tf32")


def test_in_16_bits_the_gradient_keeps_the_small_part_that_comes_through_the_mean():
    def loss(w, x, weight, target):
        y = jax.nn.leaky_relu(norm("batch", conv(x, w), weight, 0 * weight, 3), 0.5)
        return (conv(y, jnp.eye(8, dtype=x.dtype)[None, None]) * target).astype(float).sum()

    rng, shape = np.random.default_rng(0), (2, 640, 640, 8)
    # The mean of x multiplies whatever the norm leaves of the cotangent's mean.
    x = (normal(rng, shape) + 8).astype(jnp.bfloat16)
    w, weight, target = (normal(rng, each, "bfloat16") for each in ((1, 1, 8, 8), ROW, shape))
    exact = in_float64_on_cpu(jax.grad(loss), w, x, weight, target)
    with fusing_at_any_size():
        assert "convolution + moments" in fused(jco.optimize(loss), w, x, weight, target)
        jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
        ours, plain = (
            np.linalg.norm(np.float64(jit(jax.grad(f))(w, x, weight, target)) - exact)
            for f in (jco.optimize(loss), loss)
        )
    # Plain JAX loses all of that part. What we lose of it varies with the order of the sums.
    assert ours < 0.15 * plain
    assert plain > np.linalg.norm(exact)


def test_a_long_expression_stays_with_xla_and_explain_says_so():
    def layer(x, w):
        return functools.reduce(lambda y, _: jnp.sin(y) * y, range(40), conv(x, w))

    _, x, w, *_ = chain_arrays()
    with fusing_at_any_size(), listening() as fusions:
        assert "sin" in str(jax.make_jaxpr(jco.optimize(layer))(x, w))
    assert [each for each in fusions if re.match("it is longer than 48", each.reason or "")]


@pytest.mark.parametrize(
    ("total", "dtype"),
    [
        (lambda y: jnp.abs(y).mean(), "float32"),
        (lambda y: jnp.cos(y).reshape(2, -1).sum(1).mean(), "float32"),
        (lambda y: jnp.square(y).mean(), "bfloat16"),
    ],
)
def test_a_layer_stores_nothing_for_the_last_function_of_a_loss(total, dtype):
    def loss(x, w, target):
        return total(conv(x, w, 8) - target)

    target, x, _, w, *_ = chain_arrays(dtype=dtype)
    step = jax.value_and_grad(jco.optimize(loss), (0, 1))
    with fusing_at_any_size(), on_own_kernels():
        actual, report = run(step, x, w, target), jco.explain(step, x, w, target)
    (forward,) = (row.problem for row in report.preview or report if row.problem.kind == "forward")
    assert forward.epilogue
    assert len(forward.results) == 1
    expected = in_float64_on_cpu(jax.value_and_grad(loss, (0, 1)), x, w, target)
    assert_close(actual, expected, "tf32" if dtype == "float32" else dtype)


@pytest.mark.parametrize("seed", range(40 if jax.default_backend() == "gpu" else 6))
def test_random_expressions_around_random_layers(seed):
    rng = np.random.default_rng([32, seed])
    layout, groups = pick(rng, "NHWC", "NCHW"), pick(rng, 1, 1, 2, 8)
    sizes = {"N": pick(rng, 1, 3), "H": pick(rng, 4, 9), "W": pick(rng, 1, 7, 16), "C": 8}
    image, shapes = tuple(map(sizes.get, layout)), []

    def expression():
        steps = []
        for _ in range(pick(rng, 1, 2, 3)):
            if pick(rng, False, True):
                steps.append((pick(rng, *UNARY[1:2], *UNARY[3:]), None))
            else:
                varying = pick(rng, "", "C", "NC", "N", "HW", "NHWC")
                shapes.append(tuple(sizes[axis] if axis in varying else 1 for axis in layout))
                steps.append((pick(rng, *BINARY[:3], BINARY[4]), len(shapes) - 1))
        return lambda x, operands: functools.reduce(
            lambda x, step: step[0](x, *[operands[n] for n in step[1:] if n is not None]), steps, x
        )

    before, after = expression(), expression()
    pads = [(1, 1) if axis in "HW" else (0, 0) for axis in layout]
    mode = pick(rng, "constant", "wrap", "edge") if groups == 1 else "constant"

    def layer(x, w, *operands):
        padded = jnp.pad(before(x, operands), pads, mode)
        numbers = layout, "HWIO", layout
        y = lax.conv_general_dilated(padded, w / 8, (1, 1), "VALID", None, None, numbers, groups)
        return after(y, operands)

    shapes = [image, image, (3, 3, 8 // groups, 8), *shapes]
    assert_right(layer, [normal(rng, shape, "float32") for shape in shapes], "bfloat16")
