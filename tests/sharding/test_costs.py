"""Programs for eight devices cost no more than under lax, and give its results."""

import json

import pytest

from support import python
from support.sharded_programs import DEVICES, INTERFACES, MODES, PROGRAMS, shortcomings


def test_on_eight_cpu_devices():
    # The interfaces take turns, so each meets every mode. The manual's figures are install()'s.
    cases = [
        (name, mode, [*dict.fromkeys([INTERFACES[(p + m) % 4], *["install"] * (mode == "auto")])])
        for p, name in enumerate(PROGRAMS)
        for m, mode in enumerate(MODES)
    ]
    program = """
        import json, sys
        from support import sharded_programs
        print(json.dumps([sharded_programs.on_cpu(*case) for case in json.loads(sys.argv[1])]))
    """
    printed = python(program, json.dumps(cases), JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=8)
    assert [each for case in json.loads(printed) for each in shortcomings(*case)] == []


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_on_a_mock_topology_of_eight_gpus(name, mode, tmp_path):
    program = """
        import json, sys, jax
        jax.config.update("jax_mock_gpu_topology", "1x8x1")  # Before support starts a back end.
        from support.sharded_programs import INTERFACES, costs_by_interface
        print(json.dumps(costs_by_interface(*sys.argv[1:], INTERFACES, jax.devices())))
    """
    printed = python(
        *(program, name, mode),
        XLA_FLAGS="--xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=0",
        JAX_CUDNN_OPS_SELECTION="heuristic",
        JAX_CUDNN_OPS_CACHE_DIR=tmp_path,
    )
    costs = json.loads(printed.splitlines()[-1])
    broken = shortcomings(name, mode, costs)
    if mode != "explicit" and broken == [("batch norm", mode, "optimize", "memory")]:
        excess = costs["optimize"]["temporary"] - costs["lax"]["temporary"]
        assert excess <= 4 * PROGRAMS[name].activation / DEVICES
        pytest.xfail("on an NVIDIA GPU this stores one tensor more than lax: see docs/limits.md")
    assert broken == []
