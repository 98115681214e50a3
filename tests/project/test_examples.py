"""The examples, run as a user runs them, and the benchmark's definitions."""

import ast
import dataclasses
import os
import re
from pathlib import Path

import jax
import pytest
from skimage import io
from support import ON_GPU, assert_close, python

ROOT = Path(__file__).parent.parent


def example(name, tmp_path, *arguments):
    program = (
        f"import runpy; runpy.run_path({str(ROOT / 'examples' / name)!r}, run_name='__main__')"
    )
    return python(program, *arguments, JAX_CUDNN_OPS_CACHE_DIR=tmp_path, JAX_CUDNN_OPS_STRICT=1)


def test_the_unet_learns_to_denoise(tmp_path):
    printed = example("denoise.py", tmp_path, "--steps", 100, "--output", tmp_path / "picture.png")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    before, after = map(
        float, re.search(r"([\d.]+) dB before, ([\d.]+) dB after", printed).groups()
    )
    assert losses[-1] < losses[0] / 2
    assert after > before + 3
    assert io.imread(tmp_path / "picture.png").shape == (296, 3 * 448, 3)
    routes = ast.literal_eval(re.search("Routes: (.*)", printed)[1])
    assert (sum(routes.values()), routes.get("reference", 0)) == (41, 0 if ON_GPU else 41)


def test_pretrained_resnet_matches_pytorch(tmp_path):
    # For machines that cannot reach Hugging Face.
    weights = os.environ.get("RESNET18_WEIGHTS")
    printed = example("resnet18.py", tmp_path, *(["--weights", weights] if weights else []))
    assert "Egyptian cat" in printed.splitlines()[0]


@pytest.mark.parametrize("number", range(50))
def test_the_benchmarks_three_contenders_compute_the_same(number, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import jax_layers
    import torch_layers
    import workloads

    full = workloads.every_workload()[number]
    spatial = [max(span, 4) + 2 for span in full.span] or [3, 3]
    sizes = {"channels": 4, "features": 4 * bool(full.features), "groups": min(full.groups, 2)}
    workload = dataclasses.replace(full, batch=1, spatial=spatial, dtype="float64", **sizes)
    arguments, expected = (
        [
            tensor.numpy()
            for tensor in torch_layers.as_stored_in_jax(workload, tensors(workload, "cpu"))
        ]
        for tensors in (torch_layers.random_arguments, torch_layers.expected_results)
    )
    with jax.default_device(jax.devices("cpu")[0]):
        for layer in (jax_layers.our_layer, jax_layers.lax_layer):
            assert_close(jax_layers.step_of(layer(workload), workload)(*arguments), expected)


def test_a_workloads_floor_follows_its_batch(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import workloads

    for full in workloads.load_workloads():
        assert workloads.with_batch(full, full.batch).floor_us == full.floor_us, full.name
    pool = next(w for w in workloads.every_workload() if w.name == "resnet_max@64")
    moved_bytes = 2 * 64 * 64 * (112**2 + 56**2) * 2  # Two passes, in bf16.
    assert pool.floor_us == pytest.approx(moved_bytes / 3e6)
