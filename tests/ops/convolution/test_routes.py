"""Every route and rewrite of a convolution, forced in turn, onto results that start as poison."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.operation import reference
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Slicing
from jax_cudnn_ops.ops.convolution import OPERATION
from jax_cudnn_ops.ops.convolution.routes import tensor_core
from jax_cudnn_ops.ops.convolution.routes.tensor_core_costs import promising_tilings
from jax_cudnn_ops.pointwise.activations import program_of
from jax_cudnn_ops.pointwise.program import Extent
from jax_cudnn_ops.tuning.variants import find_variants

from support import ON_GPU, assert_close, crossed, host, normal, pick
from support.convolution_classes import (
    CLASSES,
    HALVES,
    KINDS,
    any_direct,
    any_tensor_core,
    large_windows,
    layer,
    wide_and_dilated,
)
from support.forcing import OPTIONS, forced_choice, ways_of
from support.programs import fusing, random_operands, with_random_programs

FOLDING_OUTPUTS = ("wider_space_to_depth", "folded_rows", "folded_outputs")
SEEDS = 3 if ON_GPU else 1  # Compiling for the host is slow.


def forced(route_name, rewrite, problem, slicing, rng):
    """The function that computes `problem` by that route, with one of its candidates."""
    choice = forced_choice(*ways_of(problem.one_slice(slicing))[route_name, rewrite], rng)
    return functools.partial(choice.run, problem, OPTIONS, slicing)


def exact_result(problem, source, other):
    """In f64. XLA's CPU convolution spreads NaN through a dilation, so those are traced apart."""
    wide = dataclasses.replace(problem, dtype="float64", result_dtype="float64")
    source, other = source.astype(float), other.astype(float)
    exact = jax.jit(functools.partial(reference, wide))

    def convolve(values):
        return np.asarray(exact(values.astype(float), other)[0])

    result = convolve(np.where(np.isfinite(source), source, 0))
    if np.isfinite(source).all():
        return result
    # One infinity a sample, so none cancel.
    signs = convolve(np.isinf(source))
    result = np.where(signs == 0, result, np.copysign(np.inf, signs))
    return np.where(convolve(np.isnan(source)) == 0, result, np.nan)


def check(route, rewrite, problem, rng, spoil=lambda source: None):
    operands = [normal(rng, tensor.shape, tensor.dtype) for tensor in problem.operands]
    spoil(operands[0])
    slicing = Slicing(pick(rng, 1, 1, 2))
    run, before = forced(route, rewrite, problem, slicing, rng), len(host.slices_run)
    with host.handlers(on_gpu=ON_GPU):
        (actual,) = jax.device_get(jax.jit(run)(*operands))
        expected = exact_result(problem, *operands)
    assert len(host.slices_run) >= before + slicing.slices
    assert actual.dtype == problem.dtype
    assert_close(actual, expected, "tf32" if route != "kernel" and problem.uses_tf32 else None)
    return actual


def test_every_rewrite_of_a_float_convolution_is_forced_here():
    # test_rewrites.py has the first three, and test_padding_modes.py the others.
    elsewhere = {"unfused", "in_floats", "as_forward", "padded", "as_circular_forward"}
    elsewhere.add("activated_first")  # It is forced with what the kernels fuse.
    assert {rewrite for _, rewrite in CLASSES} - {None} == set(OPERATION.rewrites) - elsewhere


@pytest.mark.parametrize("seed", range(2 * SEEDS))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("route", "rewrite"), CLASSES)
def test_a_forced_route_gives_the_references_result(route, rewrite, kind, seed):
    rng = np.random.default_rng([8, seed, KINDS.index(kind), list(CLASSES).index((route, rewrite))])
    problem = dataclasses.replace(CLASSES[route, rewrite](rng), kind=kind)
    if problem.rounds_parts and rewrite in FOLDING_OUTPUTS:
        problem = dataclasses.replace(problem, dtype="float32", result_dtype="float32")
    check(route, rewrite, problem, rng)


@pytest.mark.parametrize("seed", range(36 * SEEDS))
def test_the_direct_kernel(seed):
    rng = np.random.default_rng([9, seed])
    while (problem := any_direct(rng)).is_empty:
        pass
    check("kernel", None, dataclasses.replace(problem, kind=KINDS[seed % 3]), rng)


@pytest.mark.parametrize("seed", range(12 * SEEDS))
def test_the_tensor_core_kernels(seed):
    rng = np.random.default_rng([20, seed])
    while (problem := any_tensor_core(rng)).is_empty:
        pass
    check("tensor_core", None, dataclasses.replace(problem, kind=KINDS[seed % 3]), rng)


@pytest.mark.parametrize("seed", range(SEEDS**2))
def test_a_wide_kernel_gradient_whose_dilation_is_too_long_for_cudnn(seed):
    rng = np.random.default_rng([23, seed])
    problem = wide_and_dilated(rng)
    check("tensor_core", None, problem, rng)
    assert ("tensor_core", None) not in ways_of(dataclasses.replace(problem, kind="forward"))


FUSED = [
    *[("kernel", None)] * 2,
    *[("tensor_core", None)] * 2,
    *[("banded", "as_forward")] * 2,
    ("kernel", "activated_first"),
    ("tensor_core", "unfused"),
]


@pytest.mark.parametrize("seed", range(SEEDS**2))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", range(len(FUSED)))
def test_random_programs_in_the_kernels(way, kind, seed):
    rng, (route, rewrite) = np.random.default_rng([22, seed, way, KINDS.index(kind)]), FUSED[way]
    by_sample = [Extent.SAMPLE] * (route == "tensor_core" or kind != "kernel_gradient")
    rewrite = None if rewrite == "as_forward" and kind != "input_gradient" else rewrite
    while True:
        problem = {"kernel": any_direct, "banded": large_windows}.get(route, any_tensor_core)(rng)
        problem = dataclasses.replace(problem, kind=kind)
        problem = with_random_programs(problem, rng, [Extent.CHANNEL, *by_sample])
        if not problem.is_empty and (route, rewrite) in ways_of(problem):
            break
    operands = random_operands(problem, rng)
    run, before = (
        forced(route, rewrite, problem, Slicing(pick(rng, 1, 2)), rng),
        len(host.slices_run),
    )
    with host.handlers(on_gpu=ON_GPU):
        actual = jax.device_get(jax.jit(run)(*operands))
    wide = dataclasses.replace(problem, dtype="float64", result_dtype="float64")
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(functools.partial(reference, wide))(*(a.astype(float) for a in operands))
    assert len(host.slices_run) > before
    assert_close(
        actual, expected, "tf32" if route != "kernel" and problem.uses_tf32 else problem.dtype
    )


@pytest.mark.parametrize(("kind", "dtype"), crossed(["forward", "input_gradient"], HALVES))
# cuDNN's own grouped engines spread a NaN among groups, under lax too.
@pytest.mark.parametrize(("route", "rewrite"), [key for key in CLASSES if key != ("cudnn", None)])
def test_an_infinity_reaches_only_the_results_that_depend_on_it(route, rewrite, kind, dtype):
    def spoil(source):
        middle = tuple(n // 2 for n in source.shape[1:])
        source[0][middle], source[-1][middle] = np.inf, np.nan

    rng = np.random.default_rng([10, list(CLASSES).index((route, rewrite))])
    problem = dataclasses.replace(
        CLASSES[route, rewrite](rng), kind=kind, dtype=dtype, result_dtype=dtype
    )
    assert np.isfinite(check(route, rewrite, problem, rng, spoil).astype(float)).any()


@pytest.mark.parametrize(
    ("route", "rewrite", "geometry", "sizes"),
    [
        ("kernel", None, (4, 1, 1, (3,), 2), ((16000,), (7999,))),
        ("kernel", None, (8, 1, 1, (3, 3), 2), ((76, 76), (37, 37))),
        ("cudnn", "space_to_depth", (1, 3, 64, (3, 3), 2), ((12, 12), (5, 5))),
        ("cudnn", "wider_space_to_depth", (1, 3, 8, (3, 3), 2), ((12, 12), (5, 5))),
    ],
)
def test_a_nan_that_no_window_reads_stays_out_of_the_kernel_gradient(
    route, rewrite, geometry, sizes
):
    def spoil(image):
        image[..., -1] = np.nan

    rng, (image, output) = np.random.default_rng(0), sizes
    problem = layer(
        rng,
        *geometry,
        kind="kernel_gradient",
        image=image,
        output=output,
        low=(0,) * len(image),
        batch=8,
        dtypes=["float32"],
    )
    assert np.isfinite(check(route, rewrite, problem, rng, spoil).astype(float)).all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_direct_kernel_takes_a_long_stride(kind):
    rng = np.random.default_rng(0)
    check(
        "kernel", None, layer(rng, 2, 1, 1, (3,), 40, kind=kind, image=(5000,), output=(125,)), rng
    )


def test_the_direct_kernel_takes_padding_beyond_32_bit_offsets():
    rng = np.random.default_rng(0)
    near = layer(
        rng, 2048, 1, 1, (3,), dilation=9, low=(9,), image=(9,), output=(9,), channels_last=True
    )
    far = dataclasses.replace(near, dilation=(2**20,), low=(2**20,))
    x, w = (normal(rng, tensor.shape, tensor.dtype) for tensor in near.operands)
    with host.handlers(on_gpu=ON_GPU):
        (actual,) = jax.device_get(jax.jit(forced("kernel", None, far, Slicing(), rng))(x, w))
    assert_close(actual, x.astype(float) * w[:, :, 1].astype(float))


def test_a_kernel_gradient_stays_within_the_workspace_limit():
    problem = layer(np.random.default_rng(0), 8, 1, 1, (3, 3), kind="kernel_gradient", batch=4096)
    options = Options(workspace_limit=1000)
    variant = find_variants(problem, options)[0]
    sizes = [s["workspace"] for s in variant.routes[0].propose(variant.problem, options, None)]
    assert 0 < min(sizes) <= max(sizes) <= 1000


@pytest.mark.parametrize("architecture", [(80, 163), (86, 99), (90, 227)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_tensor_core_tilings_fit_the_gpus_shared_memory_and_the_workspace_limit(kind, architecture):
    rng, (version, kibibytes) = np.random.default_rng(0), architecture
    gpu = Gpu(None, 0, "", version, hardware=DeviceModel(shared_bytes=kibibytes << 10))
    sizes = {"image": (96, 96), "output": (96, 96), "batch": 64, "channels_last": False}
    problem = layer(rng, 1, 48, 64, (3, 3), kind=kind, dtypes=["float32"], **sizes)
    options = dataclasses.replace(OPTIONS, workspace_limit=2**20)
    offered = tensor_core.ROUTE.candidates(problem, options, gpu)
    launches = [extension.describe_launch(c.call(problem, options).attributes) for c in offered]
    assert kibibytes << 9 < max(launch.shared_bytes for launch in launches) <= kibibytes << 10
    assert max(launch.workspace_bytes for launch in launches) <= options.workspace_limit


@pytest.mark.parametrize(
    ("geometry", "dtype", "expected"),
    [
        ((32, 1, 1, (3, 3)), "bfloat16", ("kernel", "features_last")),
        ((32, 1, 1, (3, 3, 3)), "float32", ("kernel", "features_last")),
        ((32, 1, 1, (31, 31)), "bfloat16", ("banded", "other_layout")),
        ((1, 3, 64, (7, 7), 2), "bfloat16", ("cudnn", "space_to_depth")),
        ((1, 3, 96, (4, 4), 4), "float16", ("cudnn", "as_matrix_product")),
        ((1, 128, 3, (3, 3)), "bfloat16", ("cudnn", "folded_outputs")),
        ((1, 64, 64, (3, 3)), "bfloat16", ("cudnn",)),
    ],
)
def test_what_is_taken_where_nothing_is_timed(geometry, dtype, expected):
    problem = layer(np.random.default_rng(0), *geometry, dtypes=[dtype], channels_last=True)
    first = find_variants(problem, Options())[0]
    assert (first.routes[0].name, *first.rewrites) == expected


@pytest.mark.parametrize(("activation", "route"), [("relu", "cudnn"), ("elu", "tensor_core")])
def test_the_route_that_fuses_an_activation_is_tried_first(activation, route):
    problem = layer(np.random.default_rng(0), 1, 64, 64, (1,), batch=4096, channels_last=True)
    problem = fusing(problem, bias=True, activation=activation)
    assert find_variants(problem, Options())[0].routes[0].name == route


@pytest.mark.parametrize("width", [32, 64, 128])
def test_a_kernel_gradient_that_cudnn_is_slow_on_gets_one_of_our_kernels(width):
    sizes = {"batch": 64, "image": (4096,), "output": (4096,), "low": (25,)}
    storage = {"kind": "kernel_gradient", "channels_last": True}
    rng = np.random.default_rng(0)
    problem = layer(rng, 1, width, width, (11,), 1, 5, HALVES, **sizes, **storage)
    routes = {route.name for each in find_variants(problem, Options()) for route in each.routes}
    assert routes & {"tensor_core", "wgmma"}


def test_a_long_epilogue_gets_tilings_that_are_quick_to_compile():
    sizes = {"batch": 32, "image": (32, 32), "output": (32, 32), "low": (1, 1)}
    problem = layer(np.random.default_rng(0), 1, 128, 128, (3, 3), dtypes=["float32"], **sizes)

    def most_results(activation):
        fused = dataclasses.replace(problem, epilogue=program_of(activation))
        tilings = promising_tilings(fused, DeviceModel(), 16)
        return max(4 * each.settings["ROWS"] * each.settings["RESULT_TILES"] for each in tilings)

    def long(x):
        return functools.reduce(lambda y, _: jax.numpy.tanh(y) * x, range(16), x)

    assert most_results(long) <= 96 < most_results(jax.nn.relu)
