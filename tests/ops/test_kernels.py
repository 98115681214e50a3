"""Our CUDA kernels without a GPU: compiled by NVRTC, and run on the host as plain C++."""

import dataclasses
import functools
import resource
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops import nn
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.operation import operation_of, reference
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.route import Origin
from jax_cudnn_ops.ops.convolution.nan_repair import nan_repair
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.routes import banded, direct, tensor_core
from jax_cudnn_ops.ops.pooling.reference import positions_of
from jax_cudnn_ops.ops.pooling.routes import separable, tiled
from jax_cudnn_ops.ops.softmax.routes import kernel as softmax_kernel
from jax_cudnn_ops.pointwise.program import Builder, Extent, Port
from jax_cudnn_ops.tuning.compiled_code import ensure_compiled

from support import ON_GPU, assert_close, host, load_nvrtc, normal, pick
from support.convolution_classes import KINDS, layer
from support.forcing import SOME_GPU
from support.hand_made_calls import problem_of, sound_calls
from support.programs import fusing, with_random_programs


@pytest.fixture(autouse=True)
def _on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="module")
def _nvrtc():
    if not ON_GPU:  # There JAX has loaded it.
        load_nvrtc()


def jitted(function, problem):
    """Or each of its operations would be compiled by itself."""
    return jax.jit(functools.partial(function, problem))


def check_on_host(route, problem, operands, rng):
    settings = pick(rng, *route.propose(problem, Options(), None))
    attributes = route.call(problem, Options(), settings).attributes

    def stored(array):
        return np.array(np.moveaxis(array, 1, -1) if problem.channels_last else array, order="C")

    expected = jitted(reference, problem)(*operands)
    buffers = [*map(stored, operands), *(np.full_like(stored(result), 77) for result in expected)]
    host.run_kernel(attributes, buffers)
    for got, wanted in zip(buffers[len(operands) :], expected, strict=True):
        got = np.moveaxis(got, -1, 1) if problem.channels_last else got
        if got.dtype == problem.dtype:
            assert_close(got, wanted)
        else:  # Any tap stands for a window that lies wholly in the padding.
            np.testing.assert_array_equal(*map(jitted(positions_of, problem), (got, wanted)))


@pytest.mark.parametrize("seed", range(18))
def test_pooling_kernel_on_the_host(seed):
    rng = np.random.default_rng([5, seed])
    rank, dtype = pick(rng, 1, 2, 2, 3), pick(rng, "float32", "bfloat16", "float64")

    def sizes(*choices):
        return [pick(rng, *choices) for _ in range(rank)]

    shape = (2, pick(rng, 1, 3, 4, 16), *sizes(8, 9, 12))
    geometry = (
        sizes(1, 2, 3, 4),
        sizes(1, 1, 2, 2, 3, 7),
        list(zip(sizes(0, 1, 1, 5), sizes(0, 1, 4))),
    )
    x, ceil_mode = np.round(2 * normal(rng, shape)).astype(jnp.dtype(dtype)), pick(rng, False, True)
    layer = pick(
        rng,
        lambda: nn.max_pool(x, *geometry, 1, ceil_mode),
        lambda: nn.max_pool(x, *geometry, sizes(1, 2), ceil_mode),
        lambda: nn.avg_pool(x, *geometry, ceil_mode, pick(rng, False, True)),
        lambda: pick(rng, nn.adaptive_avg_pool, nn.adaptive_max_pool)(x, sizes(2, 5, 14)),
    )
    problem = problem_of(layer, channels_last=pick(rng, False, True))
    dy, taps = normal(rng, problem.output_tensor.shape, dtype), []
    cases = {"forward": [x]}
    if problem.mode == "max":
        special = np.where(x == 1, np.nan, np.where(x < 0, -np.inf, x)).astype(x.dtype)
        taps = jitted(reference, dataclasses.replace(problem, kind="argmax"))(x)[1:]
        cases = {
            "forward": [special],
            "argmax": [special],
            "tangent": [*taps, normal(rng, shape, dtype)],
        }
    for kind, operands in (cases | {"gradient": [*taps, dy]}).items():
        check_on_host(tiled.ROUTE, dataclasses.replace(problem, kind=kind), operands, rng)


@pytest.mark.parametrize("layer", [nn.softmax, nn.log_softmax])
@pytest.mark.parametrize("inner", [33, 40])
def test_softmax_kernel_on_the_host(layer, inner):
    rng = np.random.default_rng(inner)
    x = normal(rng, (3, 7, inner), "float32")
    problem = problem_of(lambda: layer(x, 1))
    check_on_host(softmax_kernel.ROUTE, problem, [x], rng)
    gradient = dataclasses.replace(problem, kind="gradient")
    check_on_host(softmax_kernel.ROUTE, gradient, [np.asarray(layer(x, 1)), x], rng)


def tuners_kernel(name, dtype):
    data = {"count": 1, "period": 1, "range": [0, 1], "exponent": 0, "seed": 0}
    return {"kernel": name, "ELEMENT": dtype, **data}


def calls(dtype, architecture=90):
    x = jnp.zeros((2, 8, 8, 32), dtype)
    pools = [
        problem_of(lambda: nn.max_pool(x, 3, 2, 1, channels_last=True), kind=kind)
        for kind in ("forward", "argmax", "tangent", "gradient")
    ]
    pools += [
        problem_of(lambda: nn.adaptive_avg_pool(x, 3), kind=kind)
        for kind in ("forward", "gradient")
    ]
    softmaxes = [
        problem_of(lambda: nn.softmax(x, 1), kind=kind) for kind in ("forward", "gradient")
    ]
    pools.append(dataclasses.replace(pools[1], selects_as_lax=True))
    convolutions = [
        problem_of(
            lambda: nn.conv(x, jnp.zeros((8, 1, 7, 7), dtype), groups=8), kind=kind, **layout
        )
        for kind in Convolution.ROLES
        for layout in ({}, {"channels_last": True, "features_last": True})
    ]
    yield from (nan_repair(problem).call for problem in convolutions[1:3])
    wide = [dataclasses.replace(p, window=(100, 7), low=(96, 3)) for p in pools if not p.adaptive]
    wide.append(problem_of(lambda: nn.avg_pool(jnp.zeros((1, 1, 5000), dtype), 2000, 1)))
    narrow = [dataclasses.replace(p, groups=1, batch=64) for p in convolutions]
    rng = np.random.default_rng(architecture)
    narrow[0] = fusing(narrow[0], True, True, "gelu", padding_mode="reflect")
    narrow[1:] = (with_random_programs(problem, rng) for problem in narrow[1:])
    narrow[-1] = dataclasses.replace(narrow[-1], padding_mode="reflect")
    depthwise = [pick(rng, p, with_random_programs(p, rng, [Extent.CHANNEL])) for p in convolutions]
    gpu = Gpu(None, 0, "", architecture)
    for route, problems in (
        (tiled.ROUTE, pools),
        (separable.ROUTE, wide),
        (softmax_kernel.ROUTE, softmaxes),
        (direct.ROUTE, depthwise),
        (banded.ROUTE, convolutions),
        (tensor_core.ROUTE, narrow),
    ):
        for problem in problems:
            if not route.refusal(problem, Options()):
                for settings in route.propose(problem, Options(), gpu)[:1]:
                    yield route.call(problem, Options(), settings)
    for name in ("row_norm", "channel_sums", "interpolation"):
        problem, _ = sound_calls()[name]
        types = {field: dtype for field in vars(problem) if field.endswith("dtype")}
        for kind in {problem.kind, "forward" if name == "row_norm" else "gradient"}:
            changed = dataclasses.replace(problem, kind=kind, **types)
            (route,) = operation_of(changed).routes
            yield route.candidates(changed, Options(), gpu)[0].call(changed, Options())
    for kind in ("forward", "grid_gradient", "image_gradient"):
        problem = problem_of(
            lambda: nn.grid_sample(x[:, :3], x[..., :2], padding_mode="reflection"), kind=kind
        )
        (route,), options = operation_of(problem).routes, Options(deterministic=architecture < 90)
        yield route.candidates(problem, options, gpu)[0].call(problem, options)


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        (75, "bfloat16"),
        (80, "float16"),
        (86, "float32"),
        (90, "bfloat16"),
        (100, "float64"),
        (120, "float16"),
    ],
)
def test_every_kernel_compiles(architecture, dtype):
    helpers = [tuners_kernel(name, dtype) for name in ("fill", "compare")]
    described = {
        **sound_calls()["convolution"][1].attributes,
        "dtype": dtype,
        "result_dtype": dtype,
    }
    del described["slice_bytes"]
    helpers.append(
        described | {"kernel": "check", "stage": "check", "ELEMENT": dtype, "RESULT": dtype}
    )
    kernels = [call.attributes for call in calls(dtype, architecture)] + helpers
    expected = {"pooling", "softmax", "direct", "direct_gradient", "mend", "fill", "compare"}
    expected |= {"separable_pooling", "check", "row_norm", "channel_sums", "interpolation"}
    expected |= {"grid_sample", "grid_sample_image_gradient"}
    if architecture >= 80 and dtype.endswith("16"):
        expected |= {"banded", "banded_gradient"}
    if architecture >= 80 and dtype != "float64":
        expected |= {"tensor_core", "tensor_core_gradient"}
    assert {attributes["kernel"] for attributes in kernels} == expected
    if architecture == 120 and not ON_GPU:  # sm_80 has each of these in the same type.
        others = {k["kernel"]: k for k in kernels if not k["kernel"].startswith("tensor_core")}
        kernels = [k for k in kernels if k["kernel"] not in others] + [*others.values()]
    for attributes in kernels:
        extension.compile_kernel(attributes, architecture)
        assert extension.find_code(extension.kernel_key(attributes, architecture))[:4] == b"\x7fELF"


@pytest.mark.usefixtures("_nvrtc")
def test_compiled_code_comes_from_the_disk_cache(tmp_path, monkeypatch):
    call, options, supplied = next(calls("float32")), Options(cache_dir=tmp_path), []
    gpu, key = Gpu(None, 0, "a GPU", 90), extension.kernel_key(call.attributes, 90)
    ensure_compiled(call, Origin.OWN_KERNEL, gpu, options)
    monkeypatch.delattr(extension, "compile_kernel")
    monkeypatch.setattr(extension, "keep_code", lambda *args: supplied.append(args))
    ensure_compiled(call, Origin.OWN_KERNEL, gpu, options)
    assert supplied == [(key, extension.find_code(key))]


@pytest.mark.usefixtures("_nvrtc")
def test_compiling_leaves_the_stack_limit_alone():
    seen = {resource.getrlimit(resource.RLIMIT_STACK)}
    attributes = tuners_kernel("fill", "int16")
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(extension.compile_kernel, attributes, 80)
        while not compiling.done():
            seen.add(resource.getrlimit(resource.RLIMIT_STACK))
    compiling.result()
    assert len(seen) == 1


@pytest.mark.usefixtures("_nvrtc")
def test_compilations_that_are_not_done_in_time_are_abandoned():
    kernels = [call.attributes for call in calls("float16", 89)]
    assert not any(extension.compile_kernels(kernels, 89, 0))
    extension.stop_compiling()
    assert not extension.find_code(extension.kernel_key(kernels[-1], 89))
    assert all(extension.compile_kernels(kernels[:3], 89, 600))
    assert all(extension.find_code(extension.kernel_key(kernel, 89)) for kernel in kernels[:3])


def test_attributes_cannot_carry_code():
    with pytest.raises(jco.CudnnError, match="unknown element type"):
        extension.kernel_source(tuners_kernel("fill", "float; int oops"))
    with pytest.raises(jco.CudnnError, match="unknown constant"):
        extension.kernel_source(tuners_kernel("fill", "int8") | {"X 1\nint oops;": 1})


@pytest.mark.parametrize("kind", KINDS)
def test_a_tile_that_its_warps_outnumber_reads_no_operand_of_a_later_sample(kind):
    rng, sizes = np.random.default_rng(0), {"image": (5, 7), "output": (5, 7), "low": (1, 1)}
    builder = Builder()
    value, gate = builder.input(), builder.input(Port(Extent.SAMPLE, "float32"))
    program = builder.finish(value, [builder.add("mul", value, gate)], [])[0]
    bare = layer(rng, 1, 16, 16, (3, 3), dtypes=["float32"], kind=kind, batch=1, **sizes)
    later = "output_prologue" if kind == "kernel_gradient" else "epilogue"
    problem = dataclasses.replace(bare, **{later: program})
    tilings = tensor_core.ROUTE.propose(problem, Options(), SOME_GPU)
    partial = [s for s in tilings if s["SAMPLES"] == 1 and np.prod(s["TILE"]) // s["ROWS"] % 16]
    assert partial
    for settings in partial[:3]:  # Such a read would crash.
        buffers = [np.ones(tensor.shape, tensor.dtype) for tensor in problem.tensors]
        host.run_kernel(tensor_core.ROUTE.call(problem, Options(), settings).attributes, buffers)
        assert buffers[-1].max() == (5 * 7 if kind == "kernel_gradient" else 9 * 16)
