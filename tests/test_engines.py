"""Each engine that we admit must be right by itself: the heuristic choice has no witness."""

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from bare_engines import exact_result, launch, plans, random_problem
from jax import lax
from support import ON_GPU, assert_close, in_float64_on_cpu, normal, pick, run, with_gradients

import jax_cudnn_ops as jco
from jax_cudnn_ops.problem import Convolution
from jax_cudnn_ops.tuning import selection

# The square of each overflows its type.
HUGE = {"float16": 3e4, "bfloat16": 1e30, "float32": 1e30, "float64": 1e300}
# Some fused engines round the bias, which is at most 2 here, as TF32 would.
BIAS_ERROR = 2**-10


def convolution(kind, dtype, image, output, window, low, stride=1, width=4, **more):
    ones = (1,) * len(image)
    return Convolution(
        kind=kind,
        dtype=dtype,
        result_dtype=dtype,
        batch=2,
        groups=1,
        channels=width,
        features=width,
        image=image,
        output=output,
        window=window,
        stride=(stride,) * len(image),
        dilation=ones,
        low=low,
        channels_last=False,
        **more,
    )


SIGNAL = (128,), (125,), (4,), (0,)
# Where blocked engines go wrong.
KNOWN = [
    convolution("kernel_gradient", "float32", (128,), (128,), (3,), (2,)),
    convolution("kernel_gradient", "float64", (8, 8), (4, 4), (3, 3), (0, 0), stride=2),
    convolution("kernel_gradient", "float32", (24, 8), (13, 5), (3, 2), (2, 1), stride=2),
    convolution("input_gradient", "float32", (24, 8), (13, 5), (3, 2), (2, 1), stride=2),
    convolution("kernel_gradient", "float32", (13, 24), (12, 22), (3, 3), (1, 0), width=16),
    *(convolution(kind, "float32", *SIGNAL) for kind in Convolution.ROLES),
    convolution("forward", "float32", *SIGNAL, bias=True, activation="relu"),
    # cuDNN's heuristic mode B crashes on these.
    convolution("kernel_gradient", "float32", (10, 1), (10, 1), (1, 2), (0, 0), width=32),
    convolution("kernel_gradient", "bfloat16", (3, 1), (5, 1), (3, 2), (2, 0), width=32),
]


def assert_every_engine_is_exact(problem, rng, most_compiled=math.inf):
    # Small integers add up exactly in any order, and under no transform.
    small = [rng.integers(-2, 3, t.shape).astype(jnp.dtype(t.dtype)) for t in problem.operands]
    values = HUGE[problem.dtype], pick(rng, -1, -1, 1) * HUGE[problem.dtype], 0, 0
    huge = [np.full_like(array, value) for array, value in zip(small, values)]
    cases = [(operands, exact_result(problem, operands)) for operands in (small, huge)]
    close = functools.partial(np.allclose, rtol=0, atol=BIAS_ERROR * problem.bias)
    is_right = {
        settings["engine"]: [close(launch(problem, plan, given), wanted) for given, wanted in cases]
        for settings, plan in plans(problem, rng, most_compiled)
    }
    assert is_right
    assert not {engine: right for engine, right in is_right.items() if not all(right)}, problem


@pytest.mark.gpu
@pytest.mark.parametrize("problem", KNOWN, ids=str)
def test_every_engine_on_a_known_trap(problem):
    assert_every_engine_is_exact(problem, np.random.default_rng(0))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", Convolution.ROLES)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dilation", [2, 64, 512])
@pytest.mark.parametrize("image", [(4000,), (24, 600)], ids=["signal", "image"])
def test_every_engine_on_a_long_dilation(image, dilation, is_causal, kind):
    rank = len(image)
    dilations = (2, dilation)[-rank:]
    low = dilations if is_causal else tuple(n // 2 for n in dilations)
    plain = convolution(kind, "bfloat16", image, image, (2,) * rank, low, width=64)
    problem = dataclasses.replace(plain, dilation=dilations, channels_last=True)
    assert_every_engine_is_exact(problem, np.random.default_rng(0))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100))
def test_every_engine_on_a_random_problem(seed):
    rng = np.random.default_rng([14, seed])
    assert_every_engine_is_exact(random_problem(rng), rng, most_compiled=2)


@pytest.mark.parametrize("gpu_at_hand", [True, False] if ON_GPU else [False])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("dtype", "padding"),
    [("float64", [(2, 0), (0, 0)]), ("float32", [(2, 0), (0, 1)]), ("float32", [(2, 2), (1, 1)])],
)
def test_the_untimed_kernel_gradient_is_right(
    dtype, padding, deterministic, gpu_at_hand, monkeypatch
):
    if not gpu_at_hand:
        monkeypatch.setattr(selection, "local_gpu", lambda: None)
    ours, theirs = (
        functools.partial(module.conv_general_dilated, window_strides=(2, 3), padding=padding)
        for module in (jco, lax)
    )
    rng = np.random.default_rng(0)
    x, w = normal(rng, (2, 4, 24, 8), dtype), normal(rng, (4, 4, 3, 2), dtype)
    arrays = normal(rng, in_float64_on_cpu(theirs, x, w).shape, dtype), x, w
    options = {"route": "cudnn", "selection": "heuristic", "deterministic": deterministic}
    actual = run(with_gradients(ours), *arrays, **options)
    expected = in_float64_on_cpu(with_gradients(theirs), *arrays)
    assert_close(actual, expected, "tf32" if dtype == "float32" else None)
