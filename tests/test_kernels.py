"""Our CUDA kernels without a GPU: compiled by NVRTC, and run on the host as plain C++."""

import ctypes
import dataclasses
import importlib.metadata
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ON_GPU, assert_close, normal, pick

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import extension
from jax_cudnn_ops.gpu import Gpu
from jax_cudnn_ops.routes import kernel_pooling, kernel_softmax, reference
from jax_cudnn_ops.routes.reference.pooling import positions_of
from jax_cudnn_ops.tuning.compiled_code import ensure_compiled

# One thread then strides over all the work.
HOST = """
#include <algorithm>
#include <cmath>
using std::max, std::min, std::exp, std::log, std::fmax;
#define __global__
#define __launch_bounds__(threads)
#define asm(...)
#define __uint_as_float(x) __builtin_bit_cast(float, unsigned(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
constexpr struct { int x; } blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};
"""


@pytest.fixture(autouse=True)
def _on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="module")
def _nvrtc():
    if not ON_GPU:  # There JAX has loaded it.
        files = importlib.metadata.files("nvidia-cuda-nvrtc")
        for prefix in ("libnvrtc-builtins.so", "libnvrtc.so"):
            ctypes.CDLL(str(next(file for file in files if file.name.startswith(prefix)).locate()))


def problem_of(layer, **changes):
    with jco.options(route="reference"):
        (row,) = jco.explain(layer)
    return dataclasses.replace(row.problem, **changes)


def check_on_host(route, problem, operands, rng, folder):
    settings = pick(rng, *route.candidates(problem, Options(), None))
    attributes = route.call(problem, Options(), settings).attributes
    library = folder / f"{problem.kind}.so"
    flags = [
        "-std=c++17",
        "-w",
        "-shared",
        "-fPIC",
        "-fno-gnu-unique",  # Or the libraries in one process would share their constants.
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
    ]
    source = HOST + extension.kernel_source(attributes)
    subprocess.run(
        ["g++", *flags, "-xc++", "-", "-o", library], input=source, text=True, check=True
    )

    def stored(array):
        return np.array(np.moveaxis(array, 1, -1) if problem.channels_last else array, order="C")

    expected = reference.run(problem, *map(jnp.asarray, operands))
    buffers = [*map(stored, operands), *(np.full_like(stored(result), 77) for result in expected)]
    getattr(ctypes.CDLL(str(library)), attributes["kernel"])(
        *(ctypes.c_void_p(b.ctypes.data) for b in buffers)
    )
    for got, wanted in zip(buffers[len(operands) :], expected, strict=True):
        got = np.moveaxis(got, -1, 1) if problem.channels_last else got
        if got.dtype == problem.dtype:
            assert_close(got, wanted)
        else:  # Any tap stands for a window that lies wholly in the padding.
            np.testing.assert_array_equal(positions_of(problem, got), positions_of(problem, wanted))


@pytest.mark.parametrize("seed", range(36))
def test_pooling_kernel_on_the_host(seed, tmp_path):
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
        taps = reference.run(dataclasses.replace(problem, kind="argmax"), jnp.asarray(x))[1:]
        cases = {
            "forward": [special],
            "argmax": [special],
            "tangent": [*taps, normal(rng, shape, dtype)],
        }
    for kind, operands in (cases | {"gradient": [*taps, dy]}).items():
        check_on_host(
            kernel_pooling.ROUTE, dataclasses.replace(problem, kind=kind), operands, rng, tmp_path
        )


@pytest.mark.parametrize("layer", [nn.softmax, nn.log_softmax])
@pytest.mark.parametrize("inner", [33, 40])
def test_softmax_kernel_on_the_host(layer, inner, tmp_path):
    rng = np.random.default_rng(inner)
    x = normal(rng, (3, 7, inner), "float32")
    problem = problem_of(lambda: layer(x, 1))
    check_on_host(kernel_softmax.ROUTE, problem, [x], rng, tmp_path)
    gradient = dataclasses.replace(problem, kind="gradient")
    check_on_host(kernel_softmax.ROUTE, gradient, [np.asarray(layer(x, 1)), x], rng, tmp_path)


def calls(dtype):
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
    for route, problems in ((kernel_pooling.ROUTE, pools), (kernel_softmax.ROUTE, softmaxes)):
        for problem in problems:
            yield route.call(problem, Options(), route.candidates(problem, Options(), None)[0])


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
    helpers = [{"kernel": name, "ELEMENT": dtype} for name in ("fill", "compare")]
    for attributes in [call.attributes for call in calls(dtype)] + helpers:
        extension.compile_kernel(attributes, architecture)
        assert extension.find_code(extension.kernel_key(attributes, architecture))[:4] == b"\x7fELF"


@pytest.mark.usefixtures("_nvrtc")
def test_compiled_code_comes_from_the_disk_cache(tmp_path, monkeypatch):
    call, options, supplied = next(calls("float32")), Options(cache_dir=tmp_path), []
    gpu, key = Gpu(None, 0, "a GPU", 90), extension.kernel_key(call.attributes, 90)
    ensure_compiled(call, gpu, options)
    monkeypatch.delattr(extension, "compile_kernel")
    monkeypatch.setattr(extension, "keep_code", lambda *args: supplied.append(args))
    ensure_compiled(call, gpu, options)
    assert supplied == [(key, extension.find_code(key))]


def test_attributes_cannot_carry_code():
    with pytest.raises(jco.CudnnError, match="not a single word"):
        extension.kernel_source({"kernel": "fill", "ELEMENT": "float; int oops"})
