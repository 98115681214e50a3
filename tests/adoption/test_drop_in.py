"""conv_general_dilated and conv_transpose against lax's."""

import functools
import inspect

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_ops as jco

from support import (
    NHWC,
    assert_close,
    in_float64_on_cpu,
    normal,
    run,
)


@pytest.mark.parametrize("selection", ["autotune", "heuristic"])
@pytest.mark.parametrize("channels", [64, 512])
def test_int8_sums_are_exact_beyond_what_f32_counts(channels, selection):
    rng = np.random.default_rng(0)
    lhs = rng.integers(100, 128, (4, 12, 12, channels), "int8")
    rhs = rng.integers(100, 128, (3, 3, channels, 32), "int8")
    arguments = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": NHWC}
    expected = in_float64_on_cpu(functools.partial(lax.conv_general_dilated, **arguments), lhs, rhs)
    ours = functools.partial(jco.conv_general_dilated, **arguments, preferred_element_type="int32")
    with jax.enable_x64(False):
        actual = run(ours, lhs, rhs, selection=selection)
    np.testing.assert_array_equal(actual, expected.astype("int32"), strict=True)


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [
        ("int8", None),
        ("int8", "int16"),
        ("int8", "int64"),
        ("int8", "float32"),
        ("uint8", "uint32"),
        ("int32", None),
        ("bool", None),
        ("complex64", None),
        ("complex64", "complex128"),
        ("float16", "bfloat16"),
        ("float32", "float64"),
    ],
)
def test_other_types_give_laxs_results(dtype, preferred):
    rng = np.random.default_rng(0)
    lhs, rhs = (
        rng.integers(0, 2 if dtype == "bool" else 12, shape) for shape in ((2, 2, 9), (3, 2, 2))
    )
    lhs, rhs = (lhs * (1 + 2j) if "complex" in dtype else lhs).astype(dtype), rhs.astype(dtype)
    arguments = {"window_strides": (2,), "padding": [(1, 2)], "preferred_element_type": preferred}
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(lax.conv_general_dilated(lhs, rhs, **arguments))
    actual = np.asarray(jco.conv_general_dilated(lhs, rhs, **arguments))
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", ["conv_general_dilated", "conv_transpose"])
def test_signatures_are_laxs(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found]

    assert parameters(jco) == parameters(lax)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    "mistake",
    [
        {"rhs": np.ones((6, 3, 3))},
        {"rhs": np.ones((6, 4, 3, 3))},
        {"rhs": np.ones((6, 4, 3), "float32")},
        {"window_strides": (1, 1)},
        {"window_strides": (0,)},
        {"window_strides": (-1,)},
        {"padding": "FULL"},
        {"padding": [1]},
        {"padding": [(0, 0), (0, 0)]},
        {"padding": [(-5, -5)]},
        {"padding": "SAME", "lhs_dilation": (2,)},
        {"lhs_dilation": (0,)},
        {"rhs_dilation": (1, 1)},
        {"dimension_numbers": ("NCH", "OIH")},
        {"dimension_numbers": ("NCH", "OIW", "NCH")},
        {"feature_group_count": 3},
        {"feature_group_count": 0},
        {"batch_group_count": 4},
        {"precision": "very"},
        {"preferred_element_type": "float16"},
    ],
    ids=lambda mistake: ",".join(mistake),
)
def test_mistakes_raise_laxs_exception_types(mistake):
    fine = {"lhs": np.ones((2, 4, 8)), "rhs": np.ones((6, 4, 3)), "window_strides": (1,)}
    arguments = {**fine, "padding": [(0, 0)], **mistake}
    with pytest.raises((TypeError, ValueError, RuntimeError)) as theirs:
        lax.conv_general_dilated(**arguments)
    with pytest.raises(theirs.type):
        jco.conv_general_dilated(**arguments)


def test_lists_numpy_integers_and_lower_case_name_the_same_problem():
    x, w = np.ones((2, 8, 8, 4)), np.ones((3, 3, 2, 6))

    def problem(*args, **kwargs):
        (row,) = jco.explain(lambda: jco.conv_general_dilated(x, w, *args, **kwargs))
        return repr(row.problem)

    clean = problem((2, 2), "SAME", dimension_numbers=NHWC, feature_group_count=2)
    typed = {"dimension_numbers": list(NHWC), "feature_group_count": np.int64(2)}
    assert problem(np.array([2, 2]), "same", [], [1, np.int32(1)], **typed) == clean
    assert problem([2, 2], [[0, 1], [0, 1]], **typed) == clean


def test_weak_types_and_padding_in_a_jax_array_are_as_in_lax():
    arguments = jnp.full((1, 1, 3), 1.0), jnp.full((1, 1, 2), 2.0), (1,), jnp.array([[1, 0]])
    ours, theirs = (module.conv_general_dilated(*arguments) for module in (jco, lax))
    assert ours.weak_type
    assert jax.typeof(ours) == jax.typeof(theirs)
    assert ours.ravel().tolist() == [2, 4, 4]


def test_lhs_dilation_is_an_input_gradient():
    (row,) = jco.explain(
        lambda x, w: jco.conv_transpose(x, w, (2, 2), "SAME"),
        np.ones((1, 5, 5, 4)),
        np.ones((4, 4, 4, 2)),
    )
    assert (row.op, row.problem.stride, row.problem.image) == (
        "conv_input_gradient",
        (2, 2),
        (10, 10),
    )


def test_default_matmul_precision_is_followed():
    x = np.ones((1, 4, 8), "float32")
    with jax.default_matmul_precision("highest"):
        rows = [
            *jco.explain(lambda: jco.conv_general_dilated(x, x, (1,), "SAME")),
            *jco.explain(lambda: jco.nn.conv(x, x)),
            *jco.explain(lambda: jco.conv_general_dilated(x, x, (1,), "SAME", precision="default")),
        ]
    assert [row.problem.uses_tf32 for row in rows] == [False, False, True]


def test_flax_linen_layers_take_it():
    def loss(conv, params, x):
        layer = flax.linen.Conv(8, (3, 3), 2, feature_group_count=2, conv_general_dilated=conv)
        return jnp.sum(layer.apply(params, x) ** 2)

    rng = np.random.default_rng(0)
    x, params = (
        normal(rng, (2, 9, 9, 4)),
        {"kernel": normal(rng, (3, 3, 2, 8)), "bias": normal(rng, 8)},
    )
    ours, theirs = (jax.grad(functools.partial(loss, m.conv_general_dilated)) for m in (jco, lax))
    assert_close(run(ours, {"params": params}, x), in_float64_on_cpu(theirs, {"params": params}, x))
