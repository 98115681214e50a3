"""Every variant of a problem gives the problem's result."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.core import custom_call
from jax_cudnn_ops.core.operation import reference
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Slicing
from jax_cudnn_ops.ops.convolution.reference import run_on_cuda
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.variants import find_variants

from support import assert_close, normal, pick
from support.lax_arguments import random_convolution


@pytest.fixture(autouse=True)
def _reference_for_handlers(monkeypatch):
    monkeypatch.setattr(
        custom_call, "run", lambda call, problem, slicing, *arrays: reference(problem, *arrays)
    )
    with jax.default_device(jax.devices("cpu")[0]), jco.options(route="reference"):
        yield


def check_variants(problem, rng):
    options = Options(route="cudnn")
    operands = [normal(rng, tensor.shape, tensor.dtype) for tensor in problem.operands]
    if problem.dtype == "int8":
        operands = [rng.integers(-128, 128, tensor.shape, "int8") for tensor in problem.operands]
    variants = find_variants(problem, options)
    assert variants
    choices = [Choice("cudnn", "", variant.rewrites) for variant in variants]
    runs = [functools.partial(choice.run, problem, options, Slicing()) for choice in choices]
    runs.append(functools.partial(reference, problem))
    *results, expected = jax.jit(lambda *arrays: [run(*arrays) for run in runs])(*operands)
    for result in results:
        assert result[0].dtype == expected[0].dtype
        assert_close(result, expected, "float64" if problem.dtype == "int8" else None)
    return {name for variant in variants for name in variant.rewrites}


@pytest.mark.parametrize("seed", range(16))
def test_convolution_variants(seed):
    rng = np.random.default_rng([3, seed])
    dtype = pick(rng, "float64", "float64", "bfloat16", "int8")
    while True:
        lhs, rhs, arguments = random_convolution(rng)
        conv = functools.partial(jco.conv_general_dilated, **arguments)
        (row,) = jco.explain(conv, *(jax.ShapeDtypeStruct(s, dtype) for s in (lhs, rhs)))
        if not row.problem.is_empty:
            break
    for kind in row.problem.ROLES:
        check_variants(dataclasses.replace(row.problem, kind=kind), rng)


def test_epilogue_variants():
    arrays = np.ones((2, 3, 6)), np.ones((4, 3, 2)), np.ones(4)
    (row,) = jco.explain(
        lambda: nn.conv(*arrays, padding=[(3, 0)], activation="tanh", residual=1.0)
    )
    assert {"unfused", "trimmed", "evenly_padded"} <= check_variants(
        row.problem, np.random.default_rng(0)
    )


@pytest.mark.parametrize("kind", ["forward", "gradient"])
def test_lrn_variants(kind):
    x = jnp.ones((2, 5, 7), "bfloat16")
    (row,) = jco.explain(lambda: nn.local_response_norm(x, 4, 0.5, channels_last=True))
    used = check_variants(dataclasses.replace(row.problem, kind=kind), np.random.default_rng(0))
    assert used == {"mirrored", "in_float32", "other_layout"}


@pytest.mark.parametrize("seed", range(8))
def test_the_integer_fallback_for_cuda(seed):
    rng = np.random.default_rng([4, seed])
    lhs, rhs, arguments = random_convolution(rng)
    conv = functools.partial(jco.conv_general_dilated, **arguments)
    (row,) = jco.explain(conv, np.zeros(lhs, "int32"), np.zeros(rhs, "int32"))
    for kind in row.problem.ROLES:
        problem = dataclasses.replace(row.problem, kind=kind)
        operands = [rng.integers(-9999, 9999, t.shape, "int32") for t in problem.operands]
        by_taps, expected = (
            jax.jit(functools.partial(run, problem))(*operands) for run in (run_on_cuda, reference)
        )
        np.testing.assert_array_equal(by_taps, expected, strict=True)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rank", "groups", "runs_channels_last"),
    [
        ("bfloat16", 2, 1, True),
        ("bfloat16", 2, 8, True),
        ("bfloat16", 3, 8, False),
        ("float64", 2, 1, None),
    ],
)
def test_the_layout_that_cudnn_tries_first(dtype, rank, groups, runs_channels_last, channels_last):
    x, w = jnp.ones((8,) * (rank + 2), dtype), jnp.ones((8, 8 // groups, *[3] * rank), dtype)
    (row,) = jco.explain(lambda: nn.conv(x, w, groups=groups, channels_last=channels_last))
    first = find_variants(row.problem, Options(route="cudnn"))[0].problem
    assert first.channels_last == (
        channels_last if runs_channels_last is None else runs_channels_last
    )
