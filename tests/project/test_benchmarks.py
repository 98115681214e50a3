"""The benchmarks' definitions."""

import dataclasses

import jax
import pytest

from benchmarks.layers import jax_layers, torch_layers, workloads
from benchmarks.models.steps import MODELS, jax_step
from support import assert_close


@pytest.mark.parametrize("number", range(50))
def test_the_benchmarks_three_contenders_compute_the_same(number):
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


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("impala", 1.09e6), ("nature_seeds", 1.69e6), ("wrn_16_4", 2.75e6), ("vae_decoder", 49.5e6)],
)
def test_a_model_has_the_size_that_its_description_gives(name, parameters):
    model = MODELS[name]
    _, (params, *_) = jax_step(dataclasses.replace(model, input_shape=(1, *model.input_shape[1:])))
    assert sum(a.size for a in jax.tree.leaves(params)) == pytest.approx(parameters, rel=0.01)


def test_a_workloads_floor_follows_its_batch():
    for full in workloads.load_workloads():
        assert workloads.with_batch(full, full.batch).floor_us == full.floor_us, full.name
    pool = next(w for w in workloads.every_workload() if w.name == "resnet_max@64")
    moved_bytes = 2 * 64 * 64 * (112**2 + 56**2) * 2  # Two passes, in bf16.
    assert pool.floor_us == pytest.approx(moved_bytes / 3e6)
