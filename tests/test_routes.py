"""Every route and rewrite of a convolution, forced in turn, onto results that start as poison."""

import dataclasses
import functools

import host
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import OPTIONS, forced_choice, ways_of
from support import ON_GPU, assert_close, normal, pick

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import Slicing
from jax_cudnn_ops.problem import Convolution
from jax_cudnn_ops.routes import reference
from jax_cudnn_ops.routes.rewrites import REWRITES
from jax_cudnn_ops.tuning.variants import find_variants

# Compiling for the host is slow.
SEEDS = 3 if ON_GPU else 1
HALVES = ("bfloat16", "float16")
KINDS = list(Convolution.ROLES)


def layer(rng, groups, channels, features, window, stride=1, dilation=1, dtypes=(), **more):
    """A problem of this class, with a random size, padding, type and layout."""
    stride, dilation = (tuple(np.broadcast_to(n, len(window)).tolist()) for n in (stride, dilation))
    spans = [(k - 1) * d + 1 for k, d in zip(window, dilation)]
    extents = [(40, 67, 128), (8, 13, 24), (4, 7)][len(window) - 1]
    low = [0 if k == s else pick(rng, 0, n // 2, n - 1) for n, k, s in zip(spans, window, stride)]
    image = [max(pick(rng, *extents), n) for n in spans]
    reach = [i + a + pick(rng, 0, a) - n for i, a, n in zip(image, low, spans)]
    dtype = pick(rng, *(dtypes or (*HALVES, "float32")))
    problem = Convolution(
        kind="forward",
        dtype=dtype,
        result_dtype=dtype,
        batch=pick(rng, 2, 4, 6),
        groups=groups,
        channels=groups * channels,
        features=groups * features,
        image=tuple(image),
        output=tuple(n // s + 1 for n, s in zip(reach, stride)),
        window=window,
        stride=stride,
        dilation=dilation,
        low=tuple(low),
        channels_last=pick(rng, False, True),
    )
    return dataclasses.replace(problem, **more)


def any_direct(rng):
    rank = pick(rng, 1, 2, 2, 3)

    def per_axis(*choices):
        return tuple(pick(rng, *choices) for _ in range(rank))

    problem = layer(
        rng,
        pick(rng, 1, 3, 8, 12, 37),
        *pick(rng, (1, 1), (1, 1), (1, 1), (1, 2), (2, 1), (3, 8), (4, 4)),
        per_axis(3, 4, 17, 37) if rank == 1 else per_axis(1, 2, 3, 3, 4, 5),
        pick(rng, 1, per_axis(1, 2, 2, 3, 4)),
        pick(rng, 1, per_axis(1, 2, 3, 4)),
        (*HALVES, "float32", "float64"),
    )
    # Negative padding, and windows that see nothing else.
    shifted = tuple(low + pick(rng, 0, 0, -1, 2) for low in problem.low)
    return dataclasses.replace(problem, low=shifted)


def large_windows(rng):
    window = pick(rng, (7, 7), (13, 13), (31, 31), (51, 5), (8, 19))
    return layer(rng, pick(rng, 1, 3), 1, 1, window, dtypes=HALVES)


def stem(rng):
    geometry = pick(rng, ((7, 7), 2), ((3, 3), 2), ((5,), 4), ((3, 4, 3), (1, 2, 2)))
    return layer(rng, 1, pick(rng, 1, 3), pick(rng, 8, 12), *geometry)


def patches(rng):
    window = pick(rng, (4, 4), (2, 2, 2), (3, 2), (5,))
    return layer(rng, 1, pick(rng, 3, 8), 16, window, window)


def narrow(rng):
    return layer(rng, 1, pick(rng, 8, 24), pick(rng, 1, 3, 8), pick(rng, (3, 3), (7,), (3, 1, 2)))


def grouped(rng):
    return layer(rng, 16, *pick(rng, (4, 4), (8, 8), (2, 4)), (3, 3), pick(rng, 1, 2))


# The route and rewrite to force, and the problems that call for them.
CLASSES = {
    ("cudnn", "as_matrix_product"): patches,
    ("cudnn", "space_to_depth"): stem,
    ("cudnn", "wider_space_to_depth"): stem,
    ("cudnn", "folded_rows"): narrow,
    ("cudnn", "folded_outputs"): narrow,
    ("cudnn", "merged_groups"): grouped,
    ("cudnn", "other_layout"): narrow,
    ("cudnn", "in_float32"): lambda rng: layer(rng, 2, 8, 8, (3, 3), dtypes=HALVES),
    ("cudnn", "evenly_padded"): lambda rng: layer(
        rng, 1, 8, 8, (3,), low=(2,), image=(9,), output=(9,)
    ),
    ("cudnn", "trimmed"): lambda rng: layer(rng, 1, 8, 8, (3, 3), low=(-1, 4)),
    ("cudnn", None): grouped,
    ("banded", None): large_windows,
    ("kernel", "features_last"): lambda rng: dataclasses.replace(
        any_direct(rng), channels_last=True
    ),
}


def forced(route_name, rewrite, problem, slicing, rng):
    """The function that computes `problem` by that route, with one of its candidates."""
    choice = forced_choice(*ways_of(slicing.one_slice(problem))[route_name, rewrite], rng)
    return functools.partial(choice.run, problem, OPTIONS, slicing)


def exact_result(problem, source, other):
    """In f64. XLA's CPU convolution spreads NaN through a dilation, so those are traced apart."""
    wide = dataclasses.replace(problem, dtype="float64", result_dtype="float64")
    source, other = source.astype(float), jnp.asarray(other, "float64")

    def convolve(values):
        return np.asarray(reference.run(wide, jnp.asarray(values, "float64"), other)[0])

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
    assert_close(actual, expected, "tf32" if route == "cudnn" and problem.uses_tf32 else None)
    return actual


def test_every_rewrite_of_a_float_convolution_is_forced_here():
    # test_rewrites.py has these four; the banded input gradient takes `as_forward` here too.
    elsewhere = {"unfused", "in_floats", "mirrored", "as_forward"}
    assert {rewrite for _, rewrite in CLASSES} - {None} == set(REWRITES) - elsewhere


@pytest.mark.parametrize("seed", range(2 * SEEDS))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("route", "rewrite"), CLASSES)
def test_a_forced_route_gives_the_references_result(route, rewrite, kind, seed):
    rng = np.random.default_rng([8, seed, KINDS.index(kind), list(CLASSES).index((route, rewrite))])
    check(route, rewrite, dataclasses.replace(CLASSES[route, rewrite](rng), kind=kind), rng)


@pytest.mark.parametrize("seed", range(36 * SEEDS))
def test_the_direct_kernel(seed):
    rng = np.random.default_rng([9, seed])
    while (problem := any_direct(rng)).is_empty:
        pass
    check("kernel", None, dataclasses.replace(problem, kind=KINDS[seed % 3]), rng)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", ["forward", "input_gradient"])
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
    variant = find_variants(problem, options)[0][0]
    sizes = [s["workspace"] for s in variant.routes[0].candidates(variant.problem, options, None)]
    assert 0 < min(sizes) <= max(sizes) <= 1000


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
    first = find_variants(problem, Options())[0][0]
    assert (first.routes[0].name, *first.rewrites) == expected
