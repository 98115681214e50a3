"""Reading options, and when they take effect."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.core.options import Options, current_options, from_environment

from support import cuda_text, python

X = np.ones((1, 4, 8), "float32")


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("route", " cuDNN", "cudnn"),
        ("selection", "Heuristic", "heuristic"),
        ("strict", np.True_, True),
        ("strict", 1, True),
        ("allow_inexact", "Yes", True),
        ("allow_inexact", "false", False),
        ("workspace_limit", np.int64(4096), 4096),
        ("workspace_limit", 1e9, 10**9),
        ("workspace_limit", "256 MiB", 2**28),
        ("workspace_limit", "1.5GB", 1_500_000_000),
        ("workspace_limit", "1_000", 1000),
        ("workspace_limit", 0, 0),
        ("cache_dir", "~/my cache", Path.home() / "my cache"),
        *(("cache_dir", word, None) for word in ("None", "off", "0", "No", False)),
        ("cache_dir", "ON", Options().cache_dir),
        ("cache_dir", "./off", Path("off").absolute()),
    ],
)
def test_values_as_people_type_them(name, typed, meant):
    with jco.options(**{name: typed}):
        assert getattr(current_options(), name) == meant
    assert from_environment({f"JAX_CUDNN_OPS_{name.upper()}": str(typed)}) == Options(
        **{name: meant}
    )


@pytest.mark.parametrize(
    "mistake",
    [
        {"route": "fast"},
        {"strict": "maybe"},
        {"workspace_limit": -1},
        {"workspace_limit": True},
        {"workspace_limit": "1e400"},
        {"cache_dir": 3},
        {"cache_dir": "gs://bucket/cache"},
        {"cache_dir": Path("s3://bucket/cache")},
        {"rout": "auto"},
    ],
    ids=str,
)
def test_a_bad_option_is_named_and_changes_nothing(mistake):
    before = current_options()
    with pytest.raises((ValueError, TypeError), match=next(iter(mistake))):
        jco.configure(selection="exhaustive", **mistake)
    assert current_options() == before


def test_a_bad_variable_is_named():
    with pytest.raises(ValueError, match=r"JAX_CUDNN_OPS_ROUTE must be one of .*'fast'"):
        from_environment({"JAX_CUDNN_OPS_ROUTE": "fast"})


def test_the_environment_is_read_at_import():
    program = (
        "from jax_cudnn_ops.core.options import current_options; print(current_options().route)"
    )
    assert python(program, JAX_CUDNN_OPS_ROUTE="Reference") == "reference\n"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", False),
        ("--xla_gpu_deterministic_ops=true", True),
        ("--xla_dump_to=/tmp --xla_gpu_exclude_nondeterministic_ops", True),
        ("--xla_gpu_deterministic_ops='true'", True),
        ("--xla_gpu_deterministic_ops=false", False),
    ],
)
@pytest.mark.parametrize("in_a_file", [False, True])
def test_deterministic_follows_xlas_flags(flags, expected, in_a_file, monkeypatch, tmp_path):
    if in_a_file:
        (tmp_path / "my flags").write_text(flags.replace(" ", "\n"))
        flags = str(tmp_path / "my flags")
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert current_options().deterministic == expected
    with jco.options(deterministic=False):
        assert current_options().selection == "autotune"


@pytest.mark.parametrize("folder", ["", "/somewhere"])
def test_it_imports_without_a_home_directory(folder):
    program = """
        import os, pwd
        for name in ("HOME", "XDG_CACHE_HOME"):
            os.environ.pop(name, None)
        pwd.getpwuid = {}.__getitem__
        import jax_cudnn_ops as jco
        print(jco.cache_info().path)
    """
    assert python(program, JAX_CUDNN_OPS_CACHE_DIR=folder) == f"{folder or None}\n"


def test_a_changed_option_reaches_functions_jitted_earlier():
    layer = jax.jit(lambda x: nn.conv(x, x))
    assert "jax_cudnn_ops" in cuda_text(layer, X)
    with jco.options(route="reference"):
        assert "jax_cudnn_ops" not in cuda_text(layer, X)
    try:
        jco.configure(route="reference")
        assert "jax_cudnn_ops" not in cuda_text(layer, X)
    finally:
        jco.configure(route="auto")


def test_a_scope_inside_a_jitted_function_reaches_its_gradient():
    def loss(x):
        with jco.options(route="reference"):
            return nn.conv(x, x).sum()

    assert "jax_cudnn_ops" not in cuda_text(jax.grad(loss), X)


def test_scopes_nest_and_stay_on_their_thread():
    with jco.options(strict=True), jco.options(route="cudnn"), ThreadPoolExecutor(1) as pool:
        assert (current_options().strict, current_options().route) == (True, "cudnn")
        assert not pool.submit(current_options).result().strict
