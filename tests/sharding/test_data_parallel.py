"""Our custom calls on several devices: run by the host's handler, and compiled for mock GPUs."""

import json

import jax
import pytest
from jax import P
from jax.sharding import AxisType

import jax_cudnn_ops as jco

from support import assert_close, host, python
from support.data_parallel import MODES, arguments, census, check_census, expected, step_for

INTERFACES = ("install", "drop-in")


def compiled_and_run(interface, mode, mesh_shape=(4,)):
    with (
        host.handlers(),
        step_for(interface, mode, jax.devices("cpu"), mesh_shape) as (step, places),
    ):
        placed = jax.device_put(arguments(), places)
        compiled, before = step.lower(*placed).compile(), len(host.slices_run)
        actual = jax.device_get(jax.block_until_ready(compiled(*placed)))
    assert_close(actual, expected())
    return census(compiled.as_text()), len(host.slices_run) - before


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("interface", INTERFACES)
def test_each_device_runs_only_its_share(interface, mode):
    counted, slices = compiled_and_run(interface, mode)
    check_census(counted, mode)
    assert slices == 4 * counted["ours"]


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_batch_sharded_over_one_of_two_mesh_axes(mode):
    counted, slices = compiled_and_run("install", mode, (2, 2))
    check_census(counted, mode)
    assert slices == 4 * counted["ours"]


def test_samples_of_2_to_the_31_elements_are_shared_out_too():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    sharding = jax.NamedSharding(mesh, P("x"))
    x = jax.ShapeDtypeStruct((4, 8, 2**14, 2**14), "bfloat16", sharding=sharding)
    with host.handlers():
        text = jax.jit(lambda x: jco.nn.avg_pool(x, 2)).lower(x).compile().as_text()
    assert census(text)["ours"] == 1
    assert f"bf16[1,{2**31}]" in text
    assert "all-gather" not in text


@pytest.mark.gpu
@pytest.mark.parametrize("interface", INTERFACES)
def test_the_gpu_compiler_partitions_the_calls(interface, tmp_path):
    program = """
        import json, sys, jax
        jax.config.update("jax_mock_gpu_topology", "1x4x1")  # Before support starts a back end.
        from support.data_parallel import MODES, arguments, census, step_for
        counted = {}
        for mode in MODES:
            with step_for(sys.argv[1], mode, jax.devices()) as (step, shardings):
                abstract = lambda a, at: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=at)
                lowered = step.lower(*jax.tree.map(abstract, arguments(), shardings))
                counted[mode] = census(lowered.compile().as_text())
        print(json.dumps(counted))
    """
    printed = python(
        program,
        interface,
        XLA_FLAGS="--xla_gpu_shard_autotuning=false",
        JAX_CUDNN_OPS_SELECTION="heuristic",
        JAX_CUDNN_OPS_CACHE_DIR=tmp_path,
    )
    print(printed)
    counts = json.loads(printed)
    for mode in MODES:
        check_census(counts[mode], mode)
