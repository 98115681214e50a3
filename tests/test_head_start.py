"""Under install(), the first trace starts cuDNN and the compilers in the background."""

import json
import threading
from pathlib import Path

import jax
import pytest
from support import python

import jax_cudnn_ops as jco
from jax_cudnn_ops import compat
from jax_cudnn_ops.tuning import head_start

# Traces under install(), and waits for what that began.
TRACE = """
        with jco.install():
            jax.jit(lambda x: x + 1).trace(jax.ShapeDtypeStruct((3,), "float32"))
        for thread in threading.enumerate():
            if "head_start" in thread.name:
                thread.join()
        compiled_code._compilers.shutdown()
"""
IMPORTS = """
        import json, sys, threading
        sys.path.insert(0, sys.argv[1])
        import jax, jax_cudnn_ops as jco
        from jax_cudnn_ops.tuning import compiled_code, head_start
"""
MOCKED = """
        import mock_nvidia as mock
        mock.load()
        jco.compat.is_running = lambda platform: True
        head_start.first_gpu = lambda: jco.gpu.Gpu(jax.devices("cpu")[0], 0, "Mock GPU", 90)
"""


def printed_by(*parts, **environment):
    return json.loads(python(IMPORTS + "".join(parts), Path(__file__).parent, **environment))


def trace():
    jax.jit(lambda x: x + 1).trace(jax.ShapeDtypeStruct((3,), "float32"))


@pytest.mark.parametrize("is_running", [False, True])
def test_it_needs_install_and_a_running_back_end(is_running, monkeypatch):
    begun = []
    monkeypatch.setattr(compat, "is_running", lambda platform: is_running)
    monkeypatch.setattr(head_start, "begin", lambda: begun.append(threading.current_thread()))
    with jco.install():
        begun.clear()
        trace()
    assert (threading.current_thread() in begun) == is_running
    begun.clear()
    trace()
    assert not begun


def test_a_back_end_is_running_once_it_has_been_used():
    program = """
        before = jco.compat.is_running("cpu")
        jax.devices()
        print(json.dumps([before, jco.compat.is_running("cpu")]))
    """
    assert printed_by(program) == [False, True]


@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_process_starts_each_once_and_launches_nothing(is_distributed):
    start = f"\n        jax.distributed.is_initialized = lambda: {is_distributed}"
    end = "\n        print(json.dumps(mock.calls))"
    calls = printed_by(MOCKED, start, TRACE, TRACE, end, JAX_PLATFORMS="cpu")
    assert calls.count("cudnnCreate") == 1
    assert calls.count("nvrtcCompileProgram") == (not is_distributed)
    assert "cudnnBackendFinalize" in calls
    assert not {"cudnnBackendExecute", "cuLaunchKernel", "cuGraphLaunch"} & set(calls)


def test_a_failure_waits_for_the_first_use():
    start = "\n        mock.failing['cudnnCreate'] = mock.OUT_OF_MEMORY"
    end = """
        tried = mock.calls.count("cudnnCreate")
        try:
            jco.gpu.local_gpu()
        except jco.errors.OutOfMemoryError:
            print(tried)
    """
    assert printed_by(MOCKED, start, TRACE, end, JAX_PLATFORMS="cpu") == 1


def test_a_first_trace_while_python_exits():
    program = """
        import atexit
        jco.install()
        jco.compat.is_running = lambda platform: True
        atexit.register(lambda: print(jax.jit(lambda x: x + 1)(1)))
    """
    assert printed_by(program) == 2


@pytest.mark.gpu
def test_the_engines_are_loaded_before_anything_is_lowered():
    start = """
        def loaded():
            return "libcudnn_engines_precompiled" in open("/proc/self/maps").read()

        jax.devices()
        before = loaded()
    """
    end = "\n        print(json.dumps([before, loaded(), jco.gpu.local_gpu().fault]))"
    assert printed_by(start, TRACE, end) == [False, True, None]


@pytest.mark.gpu
def test_a_process_exits_cleanly_while_it_is_under_way():
    program = """
        jax.devices()
        jco.install()
        jax.jit(lambda x: x + 1).trace(1)
        print(json.dumps(any("head_start" in thread.name for thread in threading.enumerate())))
    """
    assert printed_by(program)
