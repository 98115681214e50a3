"""The wgmma kernels on random layers, tilings and programs."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jax_cudnn_ops as jco
from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.ops.convolution.routes import wgmma

from benchmarks.blocks import flax_blocks
from benchmarks.blocks.blocks import load_blocks
from support import (
    NHWC,
    ON_GPU,
    assert_close,
    in_float64_on_cpu,
    load_nvrtc,
    normal,
    run,
    with_gradients,
)
from support.convolution_classes import KINDS
from support.forcing import only
from support.programs import random_operands
from support.wgmma import OPTIONS, in_float64, on_wgmma, random_call, random_layer


@pytest.mark.parametrize("seed", range(30 if ON_GPU else 4))
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_random_layer(kind, is_fused, seed):
    rng = np.random.default_rng([33, seed, is_fused, KINDS.index(kind)])
    problem, tiling = random_layer(kind, is_fused, rng)
    operands = random_operands(problem, rng)
    precision = "tf32" if problem.uses_tf32 else problem.dtype
    assert_close(on_wgmma(problem, tiling, *operands), in_float64(problem, *operands), precision)


def test_the_option_runs_all_three_passes_of_a_transposed_layer():
    rng, geometry = np.random.default_rng(0), {"strides": (2, 2), "padding": "SAME"}
    arrays = [normal(rng, s, "float32") for s in ((2, 8, 10, 64), (2, 4, 5, 80), (3, 3, 80, 64))]
    ours, theirs = (
        with_gradients(functools.partial(module.conv_transpose, **geometry, dimension_numbers=NHWC))
        for module in (jco, lax)
    )
    with only(wgmma.ROUTE):
        actual = run(ours, *arrays, route="wgmma")
    assert_close(actual, in_float64_on_cpu(theirs, *arrays), "tf32")


def rows_of_chain(name):
    block = load_blocks()[name]
    x = jax.ShapeDtypeStruct(block.shape, block.dtype)
    variables = jax.eval_shape(flax_blocks.Chain(block).init, jax.random.key(0), x)
    with jco.options(selection="heuristic"):  # Other workers' load would sway a timed choice.
        report = jco.explain(flax_blocks.step_of(block, jco.optimize), variables, x, x)
    return report.preview or report


@pytest.mark.parametrize("name", ["alphazero", "ddpm"])
def test_a_wide_f32_chain_is_fused_onto_them(name):
    assert [row.route for row in rows_of_chain(name)] == ["wgmma"] * 9


def test_in_16_bits_its_norms_keep_their_kernels_and_cudnn_adds_the_bias():
    rows = rows_of_chain("vae")
    assert [row.route for row in rows if row.op.startswith("norm")] == ["kernel"] * 4


@pytest.mark.parametrize("kind", KINDS)
def test_only_hopper_gets_them(kind):
    load_nvrtc()
    rng = np.random.default_rng(KINDS.index(kind))
    call, (problem, _) = random_call(kind, rng), random_layer(kind, False, rng)
    extension.compile_kernel(call.attributes, 90)
    assert extension.find_code(extension.kernel_key(call.attributes, 90))[:4] == b"\x7fELF"
    assert wgmma.ROUTE.candidates(problem, OPTIONS, Gpu(None, 0, "", 90))
    for architecture in (80, 100):
        assert not wgmma.ROUTE.candidates(problem, OPTIONS, Gpu(None, 0, "", architecture))
        with pytest.raises(jco.CudnnError, match=f"only on Hopper .* is sm_{architecture}"):
            extension.compile_kernel(call.attributes, architecture)


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("forward", {"COLUMNS": 100}, "multiple of 64"),
        ("forward", {"CHANNELS": 65}, "multiples of 8"),
        ("forward", {"STRIDE": [1, 1, 5], "PADDING_MODE": 0}, "too long"),
        ("forward", {"BATCH": 2**26}, r"2\^30 slots"),
        ("kernel_gradient", {"scalars": [10**4, 48]}, "more splits than tiles"),
        ("kernel_gradient", {"RUNS": 3, "CHANNEL_BLOCKS": 2}, "1 or RUNS"),
        ("kernel_gradient", {"scalars": [1, 5]}, "must divide"),
    ],
)
def test_a_call_beyond_their_limits_is_refused(kind, change, cause):
    call = random_call(kind, np.random.default_rng(0))
    with pytest.raises(jco.CudnnError, match=cause):
        extension.describe_launch({**call.attributes, **change})
