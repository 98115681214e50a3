"""Under `optimize` and `install()`, random blocks are as near to float64 as plain JAX is."""

import contextlib
import re
from unittest import mock

import jax
import numpy as np
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops.fusion.fusions import listening
from jax_cudnn_ops.fusion.rewriting import PATTERN_FAILED
from jax_cudnn_ops.ops.convolution.routes import wgmma

from support import FLOATS, TOLERANCES, in_float64_on_cpu, on_handlers, pick, with_gradients
from support.forcing import at_random, fusing_at_any_size
from support.random_programs import HAZARDS, random_hazards, random_program
from support.stateful_layers import FRAMEWORKS

# A block is several operations, each within its own tolerance, and its gradient twice as many.
OPERATIONS = 4
NOISE = 1e-13  # What float64 itself leaves of a result that is exactly zero.


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("programs")))


@pytest.fixture(autouse=True)
def _small(seed):
    """Half of the programs are laid out as wide ones would be."""
    with (
        fusing_at_any_size(),
        mock.patch.object(wgmma, "wants_channels_last", return_value=seed % 4 > 1),
    ):
        yield


def check(program, evaluate, is_installed=False):
    optimized, plain = program.decorated(jco.optimize), program.decorated(lambda function: function)
    arguments = program.cotangent, *program.arrays
    with listening() as fusions:
        jax.eval_shape(optimized, *program.arrays)
    assert not [fusion for fusion in fusions if PATTERN_FAILED in str(fusion.reason)]
    patterns = "; ".join(fusion.pattern for fusion in fusions if fusion.reason is None)
    assert [word for word in program.fused if word not in patterns] == [], patterns
    assert [
        word for word in program.unfused if re.search(rf"\b{re.escape(word)}", patterns)
    ] == [], patterns

    with jco.install() if is_installed else contextlib.nullcontext(), listening() as heard:
        actual = evaluate(with_gradients(plain if is_installed else optimized), *arguments)
    assert {f.pattern for f in heard if not f.reason} >= {
        f.pattern for f in fusions if not f.reason
    }
    exact = in_float64_on_cpu(with_gradients(plain), *arguments)
    # What stays with XLA keeps its own error, such as that of a bias's gradient summed in 16 bits.
    by_jax = jax.device_get(jax.jit(with_gradients(plain))(*arguments))
    dtype = program.cotangent.dtype.name
    tolerance = OPERATIONS * TOLERANCES["tf32" if dtype == "float32" else dtype]
    scales = [np.abs(wanted[np.isfinite(wanted)]).max(initial=0) for wanted in exact]
    # A norm cancels the gradient of a bias before it, so parameters share one scale.
    scales[2:] = [max(scales[1:])] * len(scales[2:])
    for got, wanted, theirs, scale in zip(actual, exact, by_jax, scales, strict=True):
        assert got.dtype == theirs.dtype
        is_known = np.isfinite(wanted) & np.isfinite(theirs)
        got, wanted, theirs = (np.float64(array[is_known]) for array in (got, wanted, theirs))
        # Where all cancels, what is left is the rounding of terms near one.
        allowed = tolerance * (scale if scale > NOISE else 1) + 2 * np.abs(theirs - wanted).max(
            initial=0
        )
        np.testing.assert_allclose(got, wanted, 0, allowed)


def drawn(rng, dtypes, seed):
    """The first seeds have each hazard in turn."""
    hazard = HAZARDS[seed] if seed < len(HAZARDS) else None
    while True:
        hazards = random_hazards(rng, dtype := pick(rng, *dtypes))
        if hazard is None or (hazard in hazards and len(hazards & FRAMEWORKS.keys()) < 2):
            return random_program(rng, dtype, hazards)


def test_a_random_program_on_our_handlers(seed):
    rng = np.random.default_rng([20, seed])
    program = drawn(rng, FLOATS, seed)
    # These always make a call of ours. After zero padding, a layer may stay with XLA.
    while not {"norm", "padding", "residual"} & set(program.fused):
        program = drawn(rng, FLOATS, seed)
    with at_random(rng):
        check(program, on_handlers, seed % 2)


def test_a_random_program_in_plain_jax(seed):
    def on_cpu(step, *arguments):
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.device_get(jax.jit(step)(*arguments))

    rng = np.random.default_rng([21, seed])
    check(random_program(rng, "float64", random_hazards(rng, "float64")), on_cpu, seed % 2 == 0)
