"""Programs that outlive their process: JAX's compilation cache and `jax.export`."""

import functools
import json

import jax
import numpy as np
import pytest
from jax import lax

import jax_cudnn_ops as jco
from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.tuning import selection

from support import ON_GPU, assert_close, host, in_float64_on_cpu, python
from support.data_parallel import arguments, loss

STEP = jax.grad(functools.partial(loss, lax), (0, 1))


def test_a_second_process_finds_the_program_in_jaxs_cache(tmp_path):
    program = """
        import contextlib, functools, json, sys
        import jax
        from support import data_parallel, host
        import jax_cudnn_ops as jco

        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        step = jax.jit(jax.grad(functools.partial(data_parallel.loss, jax.lax)))
        on_gpu = jax.default_backend() == "gpu"
        with contextlib.nullcontext() if on_gpu else host.handlers(), jco.install():
            lowered = step.lower(*data_parallel.arguments())
            events.clear()
            gradient = jax.device_get(lowered.compile()(*data_parallel.arguments()))
        runs = jco._extension.execution_count() + len(host.slices_run)
        counts = [sum(name.endswith(end) for name in events) for end in ("hits", "misses")]
        print(json.dumps([counts, runs, gradient.tolist()]))
    """
    settings = {
        "JAX_CUDNN_OPS_CACHE_DIR": tmp_path / "ours",
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    first, second = (json.loads(python(program, **settings)) for _ in range(2))
    assert (first[0], second[0]) == ([0, 1], [1, 0])
    assert second[1] >= 8
    assert_close(np.float32(second[2]), in_float64_on_cpu(STEP, *arguments())[0], "tf32")


@pytest.mark.parametrize("gpu_at_hand", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_an_export_for_cuda_round_trips(gpu_at_hand, monkeypatch):
    if not gpu_at_hand:
        monkeypatch.setattr(selection, "local_gpu", lambda *_: None)
    with jco.install():
        export = functools.partial(jax.export.export, jax.jit(STEP), platforms=("cpu", "cuda"))
        with pytest.raises(ValueError, match="jax_cudnn_ops"):
            export()(*arguments())
        stored = export(disabled_checks=jco.export_checks())(*arguments()).serialize()
    loaded, before = jax.export.deserialize(stored), extension.execution_count()
    assert loaded.mlir_module().count("custom_call @jax_cudnn_ops_") >= 11
    actual = jax.device_get(loaded.call(*arguments()))
    assert (extension.execution_count() > before) == ON_GPU
    assert_close(actual, in_float64_on_cpu(STEP, *arguments()), "tf32")


def test_an_export_runs_its_calls_on_the_hosts_handler():
    with host.handlers(), jco.install():
        export = jax.export.export(
            jax.jit(STEP), platforms=["cpu"], disabled_checks=jco.export_checks()
        )
        stored = export(*arguments()).serialize()
    with jax.default_device(jax.devices("cpu")[0]):
        before = len(host.slices_run)
        actual = jax.device_get(jax.export.deserialize(stored).call(*arguments()))
    assert len(host.slices_run) >= before + 11
    assert_close(actual, in_float64_on_cpu(STEP, *arguments()))


@pytest.mark.parametrize("shape", ["n, 32, 32, 3", "n, 4 * h, 4 * w, 3"])
def test_symbolic_shapes_stay_with_xla(shape):
    x, kernels = arguments()
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32")
    with jco.install():
        exported = jax.export.export(jax.jit(STEP), platforms=("cpu", "cuda"))(symbolic, kernels)
    assert "custom_call @jax_cudnn_ops" not in exported.mlir_module()
    assert_close(exported.call(x, kernels), in_float64_on_cpu(STEP, x, kernels), "tf32")
