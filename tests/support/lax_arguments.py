"""Random arguments for lax's convolutions and pooling."""

import math

import numpy as np
from jax import lax

from support import pick


def laid_out(shape, spec):
    return tuple(shape[axis] for axis in np.argsort(spec))


def random_numbers(rng, rank):
    first, last = tuple(range(rank + 2)), (0, rank + 1, *range(1, rank + 1))
    shuffled = [tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)]
    specs = pick(rng, (first, first, first), (last, (rank + 1, rank, *range(rank)), last), shuffled)
    return lax.ConvDimensionNumbers(*specs)


def random_convolution(rng):
    """Shapes and arguments from the whole of lax's argument space."""
    rank = pick(rng, 1, 2, 2, 3)

    def per_axis(*choices):
        return tuple(pick(rng, *choices) for _ in range(rank))

    feature_groups, batch_groups = pick(rng, (1, 1), (1, 1), (2, 1), (3, 1), (8, 1), (1, 2), (1, 3))
    inputs, outputs = pick(rng, 1, 1, 2, 3, 8, 16), pick(rng, 1, 1, 2, 5, 8, 16)
    numbers = random_numbers(rng, rank)
    lhs = (pick(rng, 1, 2, 3) * batch_groups, inputs * feature_groups, *per_axis(4, 5, 8, 9, 12))
    rhs = (outputs * feature_groups * batch_groups, inputs, *per_axis(1, 2, 3, 3, 4))
    lhs_dilation = pick(rng, None, None, per_axis(1, 2, 3))
    padding = list(zip(per_axis(-2, -1, 0, 0, 1, 1, 2, 6), per_axis(-2, 0, 0, 1, 1, 3, 5)))
    if lhs_dilation is None:
        padding = pick(rng, padding, padding, padding, "SAME", "SAME_LOWER", "VALID")
    arguments = {
        "window_strides": pick(rng, (1,) * rank, per_axis(1, 2, 3)),
        "padding": padding,
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": pick(rng, None, per_axis(1, 2, 3)),
        "dimension_numbers": numbers,
        "feature_group_count": feature_groups,
        "batch_group_count": batch_groups,
    }
    return laid_out(lhs, numbers.lhs_spec), laid_out(rhs, numbers.rhs_spec), arguments


def extreme_convolution(rng):
    """Long strides and dilations, both at once, thousands of groups, windows beyond the input."""
    while True:
        rank = pick(rng, 1, 1, 2, 2, 3)

        def per_axis(*choices, rank=rank):
            return [pick(rng, *choices) for _ in range(rank)]

        def steps(rank=rank):
            long = int(rng.integers(4, 65))
            return pick(rng, [1] * rank, per_axis(1, 1, 2, 3), per_axis(1, 2, long, 33, 64))

        groups = pick(rng, 1, 1, 1, 1, 3, 1000, 4096)
        feature_groups, batch_groups = pick(rng, (groups, 1), (groups, 1), (1, groups))
        widths = (1, 1, 2, 4) if groups > 3 else (1, 2, 3, 8, 24, 32, 64)
        inputs, outputs = pick(rng, *widths), pick(rng, *widths)
        image = per_axis(1, 2, 5, 13, 40, 1000)
        window, strides, spread, dilation = per_axis(1, 2, 3, 3, 7, 50), steps(), steps(), steps()
        spans = [(k - 1) * d + 1 for k, d in zip(window, dilation)]
        padding = [[pick(rng, -1, 0, 1, n // 2, n - 1, n + 3) for _ in "lh"] for n in spans]
        padded = [(n - 1) * d + 1 + sum(pads) for n, d, pads in zip(image, spread, padding)]
        output = [(n - k) // s + 1 for n, k, s in zip(padded, spans, strides)]
        lhs = (pick(rng, 1, 2) * batch_groups, inputs * feature_groups, *image)
        rhs = (outputs * groups, inputs, *window)
        work = lhs[0] // batch_groups * math.prod(rhs) * math.prod(map(max, output, image))
        steep = groups > 3 or max(strides + spread + dilation) > 3 or np.greater(spans, image).any()
        if steep and min(output) > 0 and work < 10**7 and math.prod(padded) * groups < 10**7:
            break
    shuffled = [tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)]
    numbers = pick(rng, lax.ConvDimensionNumbers(*shuffled), random_numbers(rng, rank))
    arguments = {
        "window_strides": strides,
        "padding": padding,
        "lhs_dilation": spread,
        "rhs_dilation": dilation,
        "dimension_numbers": numbers,
        "feature_group_count": feature_groups,
        "batch_group_count": batch_groups,
    }
    return laid_out(lhs, numbers.lhs_spec), laid_out(rhs, numbers.rhs_spec), arguments


def random_transposed_convolution(rng):
    rank = pick(rng, 1, 2, 3)
    numbers = random_numbers(rng, rank)
    inputs, outputs, swapped = pick(rng, 1, 3, 8), pick(rng, 1, 4, 8), pick(rng, False, True)
    lhs = (2, inputs, *rng.integers(3, 7, rank))
    rhs = (*((inputs, outputs) if swapped else (outputs, inputs)), *rng.integers(1, 5, rank))
    pairs = [(pick(rng, 0, 1), pick(rng, 0, 1)) for _ in range(rank)]
    arguments = {
        "strides": tuple(rng.integers(1, 4, rank)),
        "padding": pick(rng, "SAME", "VALID", pairs),
        "rhs_dilation": pick(rng, None, tuple(rng.integers(1, 3, rank))),
        "dimension_numbers": numbers,
        "transpose_kernel": swapped,
        "use_consistent_padding": pick(rng, False, True),
    }
    return laid_out(lhs, numbers.lhs_spec), laid_out(rhs, numbers.rhs_spec), arguments


def random_pool(rng):
    """A shape, and the arguments of `lax.reduce_window` that follow its operand."""
    combine, rank = pick(rng, lax.max, lax.min, lax.add), pick(rng, 1, 2, 2, 3)
    before, after = pick(rng, (1, 1), (2, 0), (0, 0), (3, 0), (2, 2), (0, 1))

    def per_axis(filler, *choices):
        return (*[filler] * before, *(pick(rng, *choices) for _ in range(rank)), *[filler] * after)

    window = per_axis(1, 2, 3) if combine is not lax.add else per_axis(1, 9 if rank == 1 else 3)
    geometry = window, per_axis(1, 1, 2), per_axis((0, 0), (0, 0), (1, 1), (0, 2), (4, 1))
    identity = {lax.max: -np.inf, lax.min: np.inf, lax.add: 0.0}[combine]
    return per_axis(pick(rng, 2, 4), 10, 11), (identity, combine, *geometry)
