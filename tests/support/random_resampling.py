"""Seeded random cases of `interpolate` and `grid_sample`, with PyTorch as their reference."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import torch.nn.functional as F

from jax_cudnn_ops import nn

from support import FLOATS, normal, pick
from support.cases import Case, by_torch, cotangent_of, selecting_or_averaging, sizes, to_last
from support.random_norms import OWN_KERNELS


def _filter(rng, rank):
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    mode = pick(rng, "nearest", "area", linear, linear, *["bicubic"] * 3 * (rank == 2))
    if mode in ("nearest", "area"):
        return {"mode": mode}
    antialias = rank == 2 and pick(rng, False, True)
    return {"mode": mode, "align_corners": pick(rng, False, False, True), "antialias": antialias}


def interpolate(rng):
    rank, channels_last = pick(rng, 1, 2, 2, 2, 3), pick(rng, False, True)
    arguments = _filter(rng, rank)
    # A long axis rounds its positions, by more than the other modes' bounds allow either library.
    long = [(300,), (68, 140), ()][rank - 1] if arguments["mode"] in ("area", "bicubic") else ()
    shape = (pick(rng, 1, 3), pick(rng, 1, 3, 16), *sizes(rng, rank, 4, 7, 10, *long))
    # With antialiasing, PyTorch on a CPU gives all rows the first one's weights if they are 1 wide.
    least = 2 if arguments.get("antialias") else 1
    arguments |= pick(
        rng,
        {"size": sizes(rng, rank, least, 2, 5, 9, 16, *long)},
        {"scale_factor": pick(rng, 2, 3, sizes(rng, rank, 0.5, 1.5, 2.0, 2.7))},
    )

    def ours(x):
        return nn.interpolate(x, **arguments, channels_last=channels_last)

    x = to_last(normal(rng, shape, pick(rng, *FLOATS)), channels_last)
    exact = by_torch(lambda x: F.interpolate(x, **arguments), [0] * channels_last)
    case = selecting_or_averaging(rng, ours, x, exact, True, 8**rank, ())

    def magnitudes(*arrays):
        """Some of a cubic's weights are negative, so the largest sum stands for each."""
        return [np.full_like(each, np.abs(each).max()) for each in case.magnitudes(*arrays)]

    changes = {"magnitudes": magnitudes} if arguments["mode"] == "bicubic" else {}
    return dataclasses.replace(case, **OWN_KERNELS, **changes)


def grid_sample(rng):
    rank, channels_last = pick(rng, 2, 2, 3), pick(rng, False, True)
    batch, channels, dtype = pick(rng, 1, 3), pick(rng, 1, 3, 12, 32, 40), pick(rng, *FLOATS)
    image, output = sizes(rng, rank, 1, 2, 5, 8, 13), sizes(rng, rank, 1, 4, 9, 17)
    arguments = {
        "mode": pick(rng, "bilinear", "bilinear", "nearest"),
        "padding_mode": pick(rng, "zeros", "border", "reflection"),
        "align_corners": pick(rng, False, True),
    }

    def ours(x, grid):
        return nn.grid_sample(x, grid, **arguments, channels_last=channels_last)

    # No type rounds these positions, so they meet the same kinks and ties as in float64.
    reach = pick(rng, 70, 250)
    grid = (rng.integers(-reach, reach, (batch, *output, rank)) / 64).astype(jnp.dtype(dtype))
    grid[0, *[0] * rank] = 0.125
    arrays = [to_last(normal(rng, (batch, channels, *image), dtype), channels_last), grid]
    exact = by_torch(lambda x, grid: F.grid_sample(x, grid, **arguments), [0] * channels_last)

    def magnitudes(cotangent, x, grid):
        value, of_image, of_grid = exact(np.abs(cotangent), np.abs(x), grid)
        return value, of_image, np.full_like(of_grid, max(image) * math.sqrt(channels))

    terms = [2**rank, math.prod(output), channels * 2**rank]
    cotangent = cotangent_of(rng, ours, arrays)
    return Case(ours, arrays, cotangent, exact, magnitudes, terms, **OWN_KERNELS)
