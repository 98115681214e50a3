"""Compares a random case's value and gradients with float64, element by element."""

import contextlib

import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco

from support import assert_close, pick, run, with_gradients
from support.forcing import at_random

# A result is rounded, and so may be a partial sum that a rewrite or an epilogue adds up.
ROUNDINGS = 2
# What a library's exp, tanh or pow, and the few operations around it, may cost.
FUNCTION_ULPS = 16
# A partial sum stays within this many times the root of its terms' summed squares.
DEVIATIONS = 4
TF32_UNIT = 2.0**-10  # Tensor cores truncate to it.
# In smaller results the largest element may itself have cancelled.
FEWEST_FOR_A_NORM = 16


def error_bound(exact, magnitude, dtype, terms, tf32=False, inexact=False):
    """For a sum of `terms` products that is kept in f32 or f64, and stored as `dtype`.

    Each addition may round a partial sum, whose size `magnitude` and `exact` limit.
    """
    limits = jnp.finfo(dtype)
    unit = TF32_UNIT if tf32 else float(limits.eps) / 2
    summing_unit = min(float(limits.eps) / 2, 2.0**-24)
    relative = ROUNDINGS * unit + (terms + FUNCTION_ULPS) * summing_unit
    if inexact:
        # Transforms mix every element into every other, and some engines sum in the stored type.
        unit = max(unit, TF32_UNIT) if limits.bits == 32 else unit
        relative, magnitude = relative + np.sqrt(terms) * unit, magnitude.max(initial=0)
    underflow = max(16 * float(limits.smallest_subnormal), 2.0**-126)
    return relative * (np.abs(exact) + DEVIATIONS * magnitude) + underflow


def assert_within_bounds(case, actual, inexact=False):
    exact = case.in_float64(case.exact)
    magnitudes = case.in_float64(case.magnitudes)
    for number, results in enumerate(zip(actual, exact, magnitudes, case.terms, strict=True)):
        got, wanted, magnitude, terms = results
        assert (got.shape, got.dtype) == (wanted.shape, case.cotangent.dtype)
        bound = error_bound(wanted, magnitude, got.dtype, terms, case.tf32, inexact)
        differs = got.astype("float64") != wanted  # An infinity that is matched has no error.
        excess = np.abs(got[differs].astype("float64") - wanted[differs]) / bound[differs]
        assert np.all(excess <= 1), f"result {number} is off by {excess.max():.2f} times its bound"
        if not inexact and got.size >= FEWEST_FOR_A_NORM:
            assert_close(got, wanted, "tf32" if case.tf32 else None)


def random_options(rng, case):
    options = {
        "route": pick(rng, *case.routes),
        "selection": pick(rng, *["autotune", "heuristic"] * 20, "exhaustive"),
    }
    rare = [{"deterministic": True}, {"workspace_limit": pick(rng, 0, 2**16)}]
    rare += [{"allow_inexact": True}] * case.admits_inexact
    return options | pick(rng, *[{}] * 6, *rare)


def run_as_served(case, fn, *args, **options):
    """Proves that our handlers ran, wherever the options leave a candidate for the case."""
    served = options["route"] in case.served_by
    if served and (case.may_fall_back or {"deterministic", "workspace_limit"} & set(options)):
        with contextlib.suppress(jco.UnsupportedError):
            return run(fn, *args, **options)
        served = False
    return run(fn, *args, served=served, **options)


def check(case, options, rng):
    step = with_gradients(case.ours)
    with at_random(rng):
        actual = run_as_served(case, step, case.cotangent, *case.arrays, **options)
    assert_within_bounds(case, actual, options.get("allow_inexact", False))
    if case.with_indices:
        ours, expected = case.with_indices
        found = run(ours, *case.arrays, served=options["route"] == "auto", **options)
        assert found[1].dtype == np.int32
        for got, wanted in zip(found, expected, strict=True):
            np.testing.assert_array_equal(got.astype("float64"), wanted)
