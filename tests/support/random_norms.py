"""Seeded random cases of the norms, with PyTorch as their reference."""

import math

import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from jax_cudnn_ops import nn

from support import FLOATS, normal, pick
from support.cases import (
    ACTIVATIONS,
    Case,
    by_torch,
    cotangent_of,
    sizes,
    to_last,
)

OWN_KERNELS = {"served_by": ("auto",), "routes": (*["auto"] * 6, "reference")}


def norm_case(rng, name, shape, parameter_shape, arguments, terms, channels_last=False):
    """`arguments` are those of both libraries, by name."""
    dtype = jnp.dtype(pick(rng, *FLOATS))
    activation = pick(rng, None, "relu", *[pick(rng, *ACTIVATIONS)] * 3)
    shapes = {"x": shape} | pick(rng, {}, {"residual": shape}, {})
    moved = list(range(len(shapes) * channels_last))
    parameters = ("weight",) if name == "rms_norm" else ("weight", "bias")
    shapes |= {key: parameter_shape for key in parameters if rng.integers(4)}

    def before_activation(x, *rest):
        given = dict(zip(list(shapes)[1:], rest))
        residual = given.pop("residual", 0)
        # PyTorch's gradients fail for a bias without a weight, and for a channels-last batch of 1.
        given.setdefault("weight", torch.ones(parameter_shape, dtype=x.dtype))
        y = getattr(F, name)(x.contiguous(), **arguments, **given)
        if y.requires_grad:
            y.register_hook(torch.Tensor.contiguous)
        return y + residual

    def theirs(*values):
        return ACTIVATIONS.get(activation, lambda z: z)(before_activation(*values))

    def ours(*values):
        layout = {"channels_last": True} if channels_last else {}
        given = dict(zip(shapes, values))
        return getattr(nn, name)(**arguments, **given, activation=activation, **layout)

    drawn = [(normal(rng, s) + (key == "x")).astype(dtype) for key, s in shapes.items()]
    arrays = [to_last(array, at in moved) for at, array in enumerate(drawn)]
    z = before_activation(*(torch.tensor(array.astype("float64")) for array in drawn)).numpy()
    # Rounding may move a value across a kink, so those that lie near one get no cotangent.
    is_clear = to_last((np.abs(z) > 1e-3) & (np.abs(z - 6) > 0.1), channels_last)
    cotangent = cotangent_of(rng, ours, arrays) * is_clear.astype(dtype)
    exact = by_torch(theirs, moved)

    def magnitudes(*values):
        # Every element of a result draws on a whole mean, so the largest stands for each.
        sums = math.sqrt(math.prod(shape) / math.prod(parameter_shape))
        least = [1, *(sums if key in parameters else 1 for key in shapes)]
        return [np.full_like(r, max(np.abs(r).max(), n) / 4) for r, n in zip(exact(*values), least)]

    counts = [terms] * (1 + len(arrays))
    return Case(ours, arrays, cotangent, exact, magnitudes, counts, **OWN_KERNELS)


def channel_norm(name, rng):
    rank, channels = pick(rng, 1, 2, 2, 3), pick(rng, 1, 3, 8, 24, 130)
    spatial = sizes(rng, rank, *[(17, 64, 500, 2048), (5, 8, 12), (3, 4)][rank - 1])
    shape = (pick(rng, 1, 2, 5), channels, *spatial)
    arguments = {
        "batch_norm": {"running_mean": None, "running_var": None, "training": True},
        "group_norm": {"num_groups": math.gcd(channels, pick(rng, 1, 2, 8, 120))},
        "instance_norm": {},
    }[name] | {"eps": pick(rng, 1e-5, 0.1)}
    terms = math.prod(spatial)
    return norm_case(rng, name, shape, (channels,), arguments, terms, pick(rng, False, True))


def row_norm(name, rng):
    row = pick(rng, (7,), (64,), (96,), (3, 50), (768,), (1001,), (4100,))
    shape = (*pick(rng, (), (3,), (2, 5), (4, 300 // math.isqrt(row[-1]))), *row)
    arguments = {"normalized_shape": row, "eps": pick(rng, 1e-5, 0.1)}
    return norm_case(rng, name, shape, row, arguments, math.prod(row))
