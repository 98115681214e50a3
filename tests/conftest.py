import os
from unittest import mock

# Set before JAX starts: workers share one GPU, and the sharding tests want several devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import host
import jax
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops import ffi
from jax_cudnn_ops.ffi import extension

jax.config.update("jax_enable_x64", True)
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--problems", type=int, default=700, help="for test_differential.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    jco.configure(cache_dir=tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _calls_pass_the_handlers_checks():
    """So that a call that CUDA would refuse also fails where it is only lowered."""
    emit = ffi.run

    def checked(call, problem, slicing, *operands, **more):
        tensors = slicing.one_slice(problem).tensors
        assert extension.buffers_of(*call) == [(t.dtype, t.size) for t in tensors]
        return emit(call, problem, slicing, *operands, **more)

    with mock.patch.object(ffi, "run", checked):
        yield


@pytest.fixture
def handlers():
    """Our handlers run: on the GPU if there is one, else on the host. Gives their count of runs."""
    if jax.default_backend() == "gpu":
        yield extension.execution_count
    else:
        with host.handlers():
            yield lambda: len(host.slices_run)


@pytest.fixture
def empty_cache(tmp_path):
    with jco.options(cache_dir=tmp_path / "cache"):
        jco.clear_cache()
        yield tmp_path / "cache"
