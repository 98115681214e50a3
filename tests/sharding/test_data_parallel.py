"""Our custom calls on several devices: run by the host's handler, and compiled for mock GPUs."""

import functools
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jax_cudnn_ops as jco

from support import assert_close, host, python
from support.data_parallel import MODES, arguments, census, check_census, loss, step_for

INTERFACES = ("install", "drop-in")


@functools.cache
def expected():
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.grad(functools.partial(loss, lax), (0, 1))(*arguments()))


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
    assert slices == 2 * 4 * counted["ours"]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P(None, "x"), P(None, None, None, "x")], ids=str)
def test_other_shardings_give_right_results(spec, axis_type):
    def layer(x, w):
        return lax.conv_general_dilated(
            *(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 8),
            out_sharding=spec if axis_type == AxisType.Explicit else None,
        )

    x, w = arguments()[0][..., :1].repeat(8, -1), arguments()[1][1]
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    with host.handlers(), jax.set_mesh(mesh):
        placed, before = jax.device_put(x, spec), len(host.slices_run)
        wanted = jax.jit(layer)(placed, w)
        with jco.install():
            assert_close(jax.block_until_ready(jax.jit(layer)(placed, w)), wanted)
    # Where the sharding shows, XLA keeps the layer, and need gather nothing.
    assert (len(host.slices_run) == before) == (axis_type == AxisType.Explicit)


def test_samples_of_2_to_the_31_elements_are_shared_out_too():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    sharding = jax.NamedSharding(mesh, P("x"))
    x = jax.ShapeDtypeStruct((4, 8, 2**14, 2**14), "bfloat16", sharding=sharding)
    with host.handlers():
        text = jax.jit(lambda x: jco.nn.avg_pool(x, 2)).lower(x).compile().as_text()
    assert census(text)["ours"] == 1
    assert f"bf16[1,{2**31}]" in text
    assert "all-gather" not in text


def test_two_processes_lower_and_run_one_program(tmp_path):
    # Each has timings that favour another engine, and a cache of its own.
    program = """
        import hashlib, json, sys, jax, numpy as np, pytest
        import jax_cudnn_ops as jco

        number, port = map(int, sys.argv[1:3])
        jco.configure(cache_dir=sys.argv[3])
        jax.distributed.initialize(f"localhost:{port}", 2, number)
        from support import data_parallel, fake_gpu, host  # This starts the back end.

        def placed(shardings):
            def place(array, sharding):
                return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

            return jax.tree.map(place, data_parallel.arguments(), shardings)

        setting = "install", "auto", jax.devices()
        with pytest.MonkeyPatch.context() as patch, jco.options(route="cudnn"):
            fake_gpu.FakeGpu(patch).engines[1 + number].time_us = 1
            with data_parallel.step_for(*setting) as (step, at):
                text = step.trace(*placed(at)).lower(lowering_platforms=("cuda",)).as_text()
        with host.handlers(), data_parallel.step_for(*setting) as (step, at):
            gradients = jax.block_until_ready(step(*placed(at)))[1]
            gradients = [np.asarray(gradient).tolist() for gradient in gradients]
        digest = hashlib.sha256(text.encode()).hexdigest()
        print(json.dumps([digest, text.count("engine = "), len(host.slices_run), gradients]))
    """
    with socket.create_server(("localhost", 0)) as spare:
        port = spare.getsockname()[1]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": 2}
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(
            lambda number: python(program, number, port, tmp_path / str(number), **settings), (0, 1)
        )
        first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    _, engines, slices, gradients = first
    assert engines == 9
    assert slices >= 2 * 11
    assert_close([jax.numpy.array(g, "float32") for g in gradients], expected()[1])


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
