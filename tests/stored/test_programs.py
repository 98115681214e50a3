"""Programs that the first release exported still run, and give right results."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops import nn

from support import ON_GPU, assert_close, in_float64_on_cpu, normal
from support.stored_layers import LAYERS

HERE = Path(__file__).parent


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_the_samples_use_every_family_and_kernel_of_the_first_release():
    text = " ".join(load(path).mlir_module() for path in HERE.glob("programs/*.bin"))
    families = "activation convolution kernel lrn pooling softmax"
    kernels = "banded banded_gradient direct direct_gradient mend pooling softmax"
    assert sorted(set(re.findall(r"@jax_cudnn_ops_(\w+)_v1", text))) == families.split()
    assert sorted(set(re.findall(r'kernel = "(\w+)"', text))) == kernels.split()


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_exported_for_cuda(name, handlers):
    layer, loaded = LAYERS[name], load(HERE / "programs" / f"{name}.bin")
    if not ON_GPU:
        loaded = dataclasses.replace(loaded, platforms=("cpu",))
    before = handlers()
    actual = jax.device_get(loaded.call(*layer.arguments()))
    assert handlers() > before
    layer.assert_right(actual)


def stored_model(x, w, b):
    """What exported_v1.bin differentiates. It calls every `_v1` target."""
    y = nn.conv(x, w, b, padding=1, activation="relu", precision="highest")
    y = nn.local_response_norm(nn.max_pool(y, 3, 2, 1), 3)
    y = nn.softmax(nn.avg_pool(y, 2, 1), 1)
    with jco.options(route="cudnn"):
        y = nn.tanh(nn.log_softmax(nn.avg_pool(y, 2), 1))
    return jnp.sum(y**2)


def test_a_model_exported_for_two_platforms():
    loaded = load(HERE / "exported_v1.bin")
    rng, before = np.random.default_rng(0), extension.execution_count()
    arrays = [normal(rng, aval.shape, "float32") for aval in loaded.in_avals]
    actual = jax.device_get(loaded.call(*arrays))
    assert (extension.execution_count() > before) == ON_GPU
    assert_close(actual, in_float64_on_cpu(jax.value_and_grad(stored_model, (0, 1, 2)), *arrays))
