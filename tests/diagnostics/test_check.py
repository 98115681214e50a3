"""`python -m jax_cudnn_ops check`: on the GPU, or else on the host's stand-in."""

import re

import jax
import pytest

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.__main__ import main
from jax_cudnn_ops.core.operation import operation_of, operations
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.diagnostics import accuracy, check
from jax_cudnn_ops.ops import pooling
from jax_cudnn_ops.ops.pooling.routes import kernels

from support import ON_GPU, python
from support.fake_gpu import FakeGpu


@pytest.fixture
def run_check(handlers, monkeypatch, capsys):
    if not ON_GPU:
        fake = FakeGpu(monkeypatch)
        monkeypatch.setattr(check, "local_gpu", lambda: fake.gpu)
    monkeypatch.setattr(check, "_LAYERS", {"a pool": (check._max_pool, "float32", [(1, 8, 8, 4)])})

    def run():
        before = handlers()
        with pytest.raises(SystemExit) as stopped:
            main(["check"])
        assert handlers() > before
        return stopped.value.code, capsys.readouterr().out

    return run


def test_the_examples_reach_every_route_rewrite_and_handler_family():
    trials = list(accuracy.trials())
    for operation in operations():
        own = [variant for problem, variant in trials if operation_of(problem) is operation]
        assert {v.routes[0].name for v in own} == {route.name for route in operation.routes}
        assert {name for v in own for name in v.rewrites} == set(operation.rewrites)
    to_cudnn = (variant for _, variant in trials if variant.routes[0].name == "cudnn")
    families = {v.routes[0].describe(v.problem, Options(), {}).family for v in to_cudnn}
    assert families | {"kernel"} == set(extension.handlers())


def test_it_passes_and_reports_the_stack_the_routes_and_the_times(run_check):
    status, report = run_check()
    assert status == 0, report
    assert re.search(rf"(?s)jax +{jax.__version__}.*conv +banded +\d.*a pool +float32 +\d+", report)


def test_it_fails_on_a_planted_fault(run_check, monkeypatch):
    monkeypatch.setattr(accuracy, "operations", lambda: [pooling.OPERATION])
    monkeypatch.setattr(kernels, "_fixed_divisor", lambda problem: 77)
    status, report = run_check()
    assert status == 1
    # On a GPU, the tuner's own check sees it first.
    assert re.search(r"FAILED.*: avg_pool bfloat16 .* by kernel", report)
    assert not re.search(r"FAILED.*(max_pool|by cudnn)", report)


def test_without_a_gpu_it_says_so():
    program = """
        import sys
        from jax_cudnn_ops.diagnostics.check import check
        sys.stderr = sys.stdout
        print(check())
    """
    assert python(program, JAX_PLATFORMS="cpu").endswith("needs an NVIDIA GPU with cuDNN.\n2\n")
