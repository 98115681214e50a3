"""What the random problems of test_differential.py leave out of `nn`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

from support import assert_close, normal, run, with_gradients
from support.cases import by_torch


@pytest.mark.parametrize("activation", [nn.relu, nn.sigmoid, nn.tanh])
def test_activations_stay_with_xla(activation):
    assert [row.route for row in jco.explain(activation, np.ones(3))] == ["reference"]


@pytest.mark.parametrize("name", ["conv", "max_pool", "avg_pool"])
@pytest.mark.parametrize("route", ["auto", "cudnn", "reference"])
def test_uneven_padding_is_explicit_padding(name, route):
    rng = np.random.default_rng(0)
    x, w, cotangent = (normal(rng, s) for s in ((2, 4, 9, 8), (4, 4, 3, 3), (2, 4, 5, 4)))
    second = (w, torch.tensor(w)) if name == "conv" else (3, 3)
    fill = -np.inf if name == "max_pool" else 0

    def ours(x):
        return getattr(nn, name)(x, second[0], stride=2, padding=[(2, 0), (0, 2)])

    def theirs(x):
        return getattr(F, f"{name}2d")(F.pad(x, (0, 2, 2, 0), value=fill), second[1], stride=2)

    served = route == "auto" or (route, name) == ("cudnn", "conv")
    actual = run(with_gradients(ours), cotangent, x, served=served, route=route)
    assert_close(actual, by_torch(theirs)(cotangent, x))
