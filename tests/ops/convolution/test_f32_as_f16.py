"""The wgmma kernels multiply f32 as f16, and keep within 2^-9 of the sum over absolute values."""

import dataclasses

import numpy as np
import pytest

from jax_cudnn_ops.ops.convolution.problem import Convolution

from support import ON_GPU, normal
from support.convolution_classes import KINDS
from support.wgmma import in_float64, on_wgmma, tilings_of

# Two chunks of channels, and several tiles for each block.
LAYER = Convolution(
    kind="forward",
    dtype="float32",
    result_dtype="float32",
    batch=16,
    groups=1,
    channels=72,
    features=72,
    image=(8, 7),
    output=(8, 7),
    window=(2, 2),
    stride=(1, 1),
    dilation=(1, 1),
    low=(1, 0),
    channels_last=True,
    features_last=True,
)


def convolved(kind, tensors, dtype="float32"):
    """`tensors` are the image, the filter and the output. Also gives the problem's operands."""
    problem = dataclasses.replace(LAYER, kind=kind, dtype=dtype, result_dtype=dtype)
    operands = [tensors[role].astype(dtype) for role in problem.ROLES[kind][:2]]
    small = (t for t in tilings_of(problem) if t.get("COLUMNS", t.get("TILE")) == 128)
    tiling = next(t for t in small if t.get("BLOCKS", 2) == 2 and t["SHARES"] == [0, 1, 1])
    return on_wgmma(problem, tiling, *operands)[0], problem, operands


def assert_within_the_contract(kind, tensors):
    actual, problem, operands = convolved(kind, tensors)
    (exact,), (absolute,) = in_float64(problem, *operands), in_float64(problem, *map(abs, operands))
    is_special = ~np.isfinite(exact)
    np.testing.assert_array_equal(actual[is_special], exact[is_special])
    terms = problem.products // exact.size
    bound = (2.0**-9 + terms * 2.0**-24) * absolute + terms * 2.0**-126
    # Otherwise a partial sum may overflow. As in TF32, the operands' rounding counts towards that.
    in_range = absolute + np.where(np.isinf(actual), bound, 0) < np.finfo("float32").max
    assert in_range.any()
    assert np.all(np.abs(actual[in_range] - exact[in_range]) <= bound[in_range])


def ordinary(rng):
    return [normal(rng, t.shape) for t in (*LAYER.operands, *LAYER.results)]


def one_huge_pixel(x, w, y):
    x[3, :, 2, 2] = y[5, :, 4, 1] = 1e12


def huge_channels_without_weights(x, w, y):
    x[:, 66] *= 1e12
    y[:, 3] *= 1e12
    w[:, 66] = w[3] = 0


def one_tiny_feature(x, w, y):
    w[7] *= 1e-12
    y[:, 7] *= 1e-12


def huge_weights_on_dead_channels(x, w, y):
    x[:, 5] = y[:, 70] = 0
    w[:, 5] = w[70] = 1e12


def specks_among_zeros(x, w, y):
    for each in (x, y):
        each[:] = np.where(each > 2.5, 1e-13, np.where(each < -3.7, 1, 0))


def samples_of_opposite_scales(x, w, y):
    scales = 1e15 ** np.repeat([1, -1, 0, 1], 4)[:, None, None, None]
    x *= scales
    y /= scales


def an_infinity_times_a_tiny_weight(x, w, y):
    x[2, 9, 7, 0], y[11, 70, 3, 3], x[13, 1, 4, 4] = np.inf, -np.inf, np.nan
    w[:, 9] = w[70] = 1e-20


def chunks_at_both_ends_of_the_scales(x, w, y):
    for each in (x, y):
        each[:] = np.sign(each) + each / 4
        each[:8, :64] *= 2.0**20
        each[:8, 64:] *= 2.0**-60
        each[8:, :64] *= 2.0**-60
        each[8:, 64:] *= 2.0**20
    w[:36, :64] = w[64:, :] = 0


def just_beyond_f16(x, w, y):
    """After any scaling, either the largest would overflow or the smallest lose a bit."""
    for each in (x, y):
        each[:] = 0
        each[::2, 0, 0, 0], each[::2, 1, 5, 5] = 65535, 2.0**-24 * 1.49


AWKWARD = [
    one_huge_pixel,
    huge_channels_without_weights,
    one_tiny_feature,
    huge_weights_on_dead_channels,
    specks_among_zeros,
    samples_of_opposite_scales,
    an_infinity_times_a_tiny_weight,
    chunks_at_both_ends_of_the_scales,
    just_beyond_f16,
]


@pytest.mark.parametrize("spoil", AWKWARD)
@pytest.mark.parametrize("kind", KINDS)
def test_an_awkward_input(kind, spoil):
    tensors = ordinary(np.random.default_rng(0))
    spoil(*tensors)
    assert_within_the_contract(kind, tensors)


@pytest.mark.parametrize("least", [2.0**-15, 2.0**-16])
@pytest.mark.parametrize("kind", KINDS)
def test_the_worst_roundings_at_the_bottom_of_the_range(kind, least):
    """The largest value fixes the scale, and the others lie just past a tie of subnormal f16."""
    x, w, y = (np.full_like(t, least + 2.0**-25 * 1.01) for t in ordinary(np.random.default_rng(0)))
    x[:, :4] = y[:, :4] = w[:4] = w[:, :4] = 0
    x[:, 0] = y[:, 1] = w[2] = w[:, 3] = 65504
    assert_within_the_contract(kind, [x, w, y])


@pytest.mark.parametrize("seed", range(40 if ON_GPU else 2))
@pytest.mark.parametrize("kind", KINDS)
def test_exponents_that_span_the_range(kind, seed):
    """Sparse, so that no large product hides a small one. Each tensor has its own spread."""
    rng = np.random.default_rng([seed, KINDS.index(kind)])

    def spread_out(values):
        of_all, of_runs, of_each = rng.choice([0, 10, 20, 60, 126], 3)
        runs = np.repeat(rng.uniform(-1, 1, len(values) // 4), 4)[:, None, None, None]
        exponents = of_all * rng.uniform(-1, 1) + of_runs * runs
        exponents = exponents + of_each * rng.uniform(-1, 1, values.shape)
        return np.sign(values) * 2.0 ** exponents.clip(-126, 127) * (rng.random(values.shape) < 0.1)

    assert_within_the_contract(kind, [*map(spread_out, ordinary(rng))])


@pytest.mark.parametrize("scale", [1, 2.0**-30])
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_tiles_that_need_it_run_in_tf32(kind, scale):
    """Beside 65504, f16 has a bit less than TF32 for 2^-15. So the result shows which ran."""
    x, w, y = map(np.zeros_like, ordinary(np.random.default_rng(0)))
    spread, other = (y, x) if kind == "input_gradient" else (x, y)
    spread[0, 0, 3, 3] = spread[15, 1, 3, 3] = (1 + 2.0**-10) * 2.0**-15 * scale
    spread[[0, 15], 3, 3, 3], spread[15, 2, 3, 3] = 65504 * scale, 2.0**-16 * scale
    w[0, 0, 1, 0] = w[1, 1, 1, 0] = other[0, 0, 3, 3] = other[15, 1, 3, 3] = 1
    actual, *_ = convolved(kind, [x, w, y])
    places = [(0, 0, 3, 3), (15, 1, 3, 3)]
    places = [(0, 0, 1, 0), (1, 1, 1, 0)] if kind == "kernel_gradient" else places
    assert [actual[place] / scale * 2.0**15 for place in places] == [1, 1 + 2.0**-10]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_infinity_at_the_border_reaches_only_the_taps_that_read_it(dtype):
    x, w, y = ordinary(np.random.default_rng(1))
    x[4, 0, 7, 0] = np.inf
    actual, *_ = convolved("kernel_gradient", [x, w, y], dtype)
    expected = np.zeros(w.shape, bool)
    expected[:, 0, 1, 0] = True
    np.testing.assert_array_equal(~np.isfinite(actual), expected)
