"""A case: a call of ours, with its arrays and an independent reference in float64."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import torch
import torch.nn.functional as F

from support import in_float64_on_cpu, normal, pick, with_gradients

torch.set_num_threads(1)
BOTH = ("auto", "cudnn")
ACTIVATIONS = {
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "elu": F.elu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    ("leaky_relu", -0.25): functools.partial(F.leaky_relu, negative_slope=-0.25),
}


@dataclasses.dataclass
class Case:
    ours: Callable
    arrays: list
    cotangent: np.ndarray
    # These two take the cotangent and the arrays, and give the value and each gradient.
    exact: Callable
    magnitudes: Callable  # The size of what is summed or cancelled in each element.
    terms: list  # The longest sum in each.
    served_by: tuple = BOTH  # The values of `route` under which a handler must run.
    tf32: bool = False
    admits_inexact: bool = False
    routes: tuple = (*["auto"] * 4, "cudnn", "cudnn", "reference")  # To draw from.
    may_fall_back: bool = False  # cuDNN need not have an engine for it.
    with_indices: tuple | None = None  # A max pool that also gives indices, and its results.

    def in_float64(self, function):
        return function(*(np.asarray(a, "float64") for a in (self.cotangent, *self.arrays)))


def sizes(rng, rank, *choices):
    return tuple(pick(rng, *choices) for _ in range(rank))


def to_last(array, channels_last=True):
    return np.moveaxis(array, 1, -1) if channels_last else array


def by_lax(function):
    # XLA's simplifier aborts on a few of lax's convolutions.
    return functools.partial(
        in_float64_on_cpu, with_gradients(function), xla_disable_hlo_passes="algsimp"
    )


def by_torch(function, moved=()):
    """`moved` lists the arrays that are channels-last; then the value is so too."""

    def exact(cotangent, *arrays):
        tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
        value = function(*(t.movedim(-1, 1) if at in moved else t for at, t in enumerate(tensors)))
        value = value.movedim(1, -1) if moved else value
        gradients = torch.autograd.grad(value, tensors, torch.tensor(cotangent))
        return [result.detach().numpy() for result in (value, *gradients)]

    return exact


def cotangent_of(rng, ours, arrays):
    value = jax.eval_shape(ours, *arrays)
    return normal(rng, value.shape, arrays[0].dtype)


def selecting_or_averaging(rng, ours, x, exact, is_average, terms, served_by):
    def magnitudes(cotangent, x):
        # A selected value is copied, and has no error but the one that the bound always allows.
        value, gradient = exact(np.abs(cotangent), np.abs(x) if is_average else x)
        return value if is_average else np.zeros_like(value), gradient

    cotangent = cotangent_of(rng, ours, [x])
    return Case(ours, [x], cotangent, exact, magnitudes, [terms, terms], served_by)
