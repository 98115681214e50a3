import collections
import functools
import gc
import os
import shutil
from unittest import mock

# Set before JAX starts: workers share one GPU, and the sharding tests want several devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
if not shutil.which("nvidia-smi"):  # The tests' programs are tiny, so compiling takes their time.
    # XLA's tiled emitter takes seconds over one small reduction.
    untiled = "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
    os.environ.setdefault("XLA_FLAGS", f"--xla_backend_optimization_level=0 {untiled}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Idle threads of BLAS would spin.

import jax
import pytest

pytest.register_assert_rewrite("support")
import jax_cudnn_ops as jco
from jax_cudnn_ops.core import custom_call

import support.native

jax.config.update("jax_enable_x64", True)
if not support.ON_GPU:
    # Many tests compile the same program. Each worker has a folder, or it could read half an entry.
    jax.config.update("jax_compilation_cache_dir", str(support.native.FOLDER / str(os.getpid())))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_addoption(parser):
    parser.addoption("--problems", type=int, default=100, help="for test_differential.py")
    parser.addoption("--programs", type=int, default=14, help="for test_random_programs.py")


def pytest_collection_finish():
    # The imports leave millions of objects, which each full collection would walk again.
    gc.freeze()
    if not support.ON_GPU:  # There garbage may hold the GPU's memory.
        gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failing_a_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failing_a_skip((yield))


def _failing_a_skip(report):
    """A test that is skipped unnoticed guards nothing. Only a GPU, or its lack, is a reason."""
    if report.skipped and "NVIDIA GPU" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"It was skipped: {report.longrepr}"
    return report


def pytest_terminal_summary(terminalreporter):
    """What the differential run's passes came to, and the longest that any was tuned."""
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    passes = [value for r in reports for name, value in r.user_properties if name == "tuned"]
    if passes:
        routes = collections.Counter(route for _, _, route, _ in passes)
        wrong = sum("wrong answer" in reason for *_, reason in passes)
        seconds, problem, *_ = max(passes)
        terminalreporter.line(f"{len(passes)} passes tuned: {dict(routes)}")
        terminalreporter.line(f"{wrong} of them skipped a candidate that gave a wrong answer")
        terminalreporter.line(f"The slowest took {seconds:.1f} s: {problem}")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    jco.configure(cache_dir=tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _calls_pass_the_handlers_checks():
    """So that a call that CUDA would refuse also fails where it is only lowered."""
    emit = custom_call.run

    @functools.wraps(emit)
    def checked(call, problem, slicing, *operands, **more):
        support.assert_call_fits(call, problem.one_slice(slicing))
        return emit(call, problem, slicing, *operands, **more)

    with mock.patch.object(custom_call, "run", checked):
        yield


@pytest.fixture
def handlers():
    with support.handlers() as runs:
        yield runs


@pytest.fixture
def empty_cache(tmp_path):
    with jco.options(cache_dir=tmp_path / "cache"):
        jco.clear_cache()
        yield tmp_path / "cache"
