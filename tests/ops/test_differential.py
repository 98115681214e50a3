"""Random problems under random options, against float64. `./run differential` runs many more."""

import faulthandler
import functools
import json
import time
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_ops as jco
from jax_cudnn_ops.ops.convolution.routes import tensor_core, wgmma
from jax_cudnn_ops.tuning import selection

from support import in_float64_on_cpu, installed, normal, pick, python, run, with_gradients
from support.cases import by_lax
from support.differential import assert_within_bounds, check, random_options
from support.forcing import only
from support.lax_arguments import random_convolution
from support.random_problems import (
    FAMILIES,
    case_for_install,
    convolution_case,
    narrow_layer,
    random_case,
    wide_layer,
)

# How many of every hundred problems each family gets.
SHARES = dict.fromkeys(FAMILIES, 2) | {
    "extreme": 21,
    "conv_general_dilated": 13,
    "lax_conv_transpose": 4,
    "conv": 8,
    "real_layer": 3,
    "cancelling": 4,
    "conv_transpose": 4,
    "max_pool": 6,
    "avg_pool": 6,
    "wide_pool": 3,
    "relu": 1,
    "sigmoid": 1,
    "tanh": 1,
    "max_unpool": 1,
}
SECONDS_A_PROBLEM = 600


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("problems")
    for name in {"int8_seed", "install_seed", "narrow_seed", "wide_seed"} & set(
        metafunc.fixturenames
    ):
        metafunc.parametrize(name, range(count // 20))
    if "seed" in metafunc.fixturenames:
        seeds = {family: -(-count * share // 100) for family, share in SHARES.items()}
        cases = [(family, seed) for family in seeds for seed in range(seeds[family])]
        metafunc.parametrize(("family", "seed"), cases)


@pytest.fixture(autouse=True)
def _ended_if_it_hangs():
    # Only its process's end stops a kernel. xdist then names the test, and starts a new worker.
    faulthandler.dump_traceback_later(SECONDS_A_PROBLEM, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True)
def _tuning_times(monkeypatch, record_property):
    """For the summary that conftest.py prints."""

    def timed(problem, *rest):
        start = time.monotonic()
        choice, is_lasting = select(problem, *rest)
        record_property(
            "tuned", (time.monotonic() - start, str(problem), choice.route, choice.reason)
        )
        return choice, is_lasting

    select = selection._select
    monkeypatch.setattr(selection, "_select", timed)


def test_a_random_problem(family, seed):
    rng = np.random.default_rng([zlib.crc32(family.encode()), seed])
    case = random_case(family, rng)
    check(case, random_options(rng, case), rng)


def test_a_random_problem_under_install(install_seed, handlers):
    rng = np.random.default_rng([3, install_seed])
    case, mode = case_for_install(rng), pick(rng, "autotune", "heuristic")
    step = with_gradients(case.ours)
    assert_within_bounds(
        case, installed(handlers, step, case.cotangent, *case.arrays, selection=mode)
    )


def test_a_random_problem_on_the_tensor_core_route(narrow_seed):
    rng = np.random.default_rng([4, narrow_seed])
    case, mode = narrow_layer(rng), pick(rng, "autotune", "heuristic")
    with only(tensor_core.ROUTE):
        check(case, {"route": "auto", "selection": mode}, rng)


def test_a_random_problem_on_the_wgmma_route(wide_seed):
    rng = np.random.default_rng([5, wide_seed])
    case, mode = wide_layer(rng), pick(rng, "autotune", "heuristic")
    with only(wgmma.ROUTE):
        check(case, {"route": "wgmma", "selection": mode}, rng)


def test_int8_sums_are_exact(int8_seed):
    rng = np.random.default_rng([2, int8_seed])
    lhs_shape, rhs_shape, arguments = random_convolution(rng)
    lhs, rhs = (rng.integers(-128, 128, shape, "int8") for shape in (lhs_shape, rhs_shape))
    expected = in_float64_on_cpu(functools.partial(lax.conv_general_dilated, **arguments), lhs, rhs)
    ours = functools.partial(jco.conv_general_dilated, **arguments, preferred_element_type="int32")
    route = pick(rng, "auto", "auto", "cudnn", "reference")
    served = route != "reference" and bool(np.any(expected))
    with jax.enable_x64(False):
        actual = run(ours, lhs, rhs, served=served, route=route, allow_inexact=True)
    np.testing.assert_array_equal(actual, expected.astype("int32"), strict=True)


def test_the_shares_add_up():
    assert sum(SHARES.values()) == 100


def convolution(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def one_weight_lost(case):
    x, w = case.arrays
    return [x, np.where(np.arange(w.size).reshape(w.shape) == 5, 0, w)]


def in_tf32(case):
    return [(array.view("uint32") & 0xFFFFE000).view("float32") for array in case.arrays]


@pytest.mark.parametrize(
    ("dtype", "spoil"),
    [("bfloat16", one_weight_lost), ("float16", one_weight_lost), ("float32", in_tf32)],
)
def test_the_bounds_catch_a_small_fault(dtype, spoil):
    def results(arrays):
        exact = case.exact(case.cotangent, *arrays)
        return [result.astype(jnp.dtype(dtype)) for result in exact]

    rng = np.random.default_rng(0)
    arrays = [normal(rng, shape, dtype) for shape in ((2, 16, 12, 12), (8, 16, 3, 3))]
    case = convolution_case(rng, convolution, arrays, by_lax(convolution), "highest")
    assert_within_bounds(case, results(arrays))
    with pytest.raises(AssertionError, match="times its bound"):
        assert_within_bounds(case, results(spoil(case)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", [f for f in FAMILIES if f not in ("max_unpool", "extreme", "cancelling")]
)
def test_deterministic_gives_one_set_of_bits_in_20_runs_and_two_processes(family, tmp_path):
    program = """
        import hashlib, json, sys
        import jax, numpy as np
        import jax_cudnn_ops as jco
        from jax_cudnn_ops import _extension as extension
        from support.random_problems import random_case
        from support import with_gradients

        def digest(arrays):
            return hashlib.sha256(b"".join(a.tobytes() for a in jax.device_get(arrays))).hexdigest()

        family, found = sys.argv[1], []
        for seed in range(12 if family == "real_layer" else 4):
            case = random_case(family, np.random.default_rng([12, seed]))
            for route in case.served_by:
                step, before = jax.jit(with_gradients(case.ours)), extension.execution_count()
                with jco.options(route=route, deterministic=True):
                    digests = {digest(step(case.cotangent, *case.arrays)) for _ in range(20)}
                found.append([sorted(digests), extension.execution_count() > before])
        print(json.dumps(found))
    """
    first, second = (
        json.loads(python(program, family, JAX_ENABLE_X64=1, JAX_CUDNN_OPS_CACHE_DIR=folder))
        for folder in (tmp_path / "first", tmp_path / "second")
    )
    assert first == second
    assert {(len(digests), ran) for digests, ran in first} == {(1, True)}
