"""Keras 3's own training loop, with and without install()."""

import jax
import numpy as np
import pytest

import jax_cudnn_ops as jco

from support import assert_close, normal

LAYERS = {
    "Conv2D": {"filters": 8, "kernel_size": 3, "strides": 2},
    "DepthwiseConv2D": {"kernel_size": 5},
    "SeparableConv2D": {"filters": 8, "kernel_size": 3},
    "Conv2DTranspose": {"filters": 8, "kernel_size": 4, "strides": 2},
    "MaxPooling2D": {"pool_size": 3, "strides": 2},
    "AveragePooling2D": {"pool_size": 3, "strides": 1},
}


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # Importing reads and writes settings there.
    with jax.enable_x64(False):  # As Keras expects.
        import keras

        yield keras


def after_five_steps(keras, name):
    rng = np.random.default_rng(0)
    layer = getattr(keras.layers, name)(**LAYERS[name], padding="same")
    # The dense layer learns through the other's input gradient, and calls no handler itself.
    model = keras.Sequential([keras.Input((8, 8, 4)), keras.layers.Dense(8), layer])
    model.set_weights([0.2 * normal(rng, weight.shape, "float32") for weight in model.weights])
    x, y = (normal(rng, (20, *s[1:]), "float32") for s in (model.input_shape, model.output_shape))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    # TF32's rounding could move a maximum to another element.
    with jax.default_matmul_precision("highest"):
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
        return model.get_weights(), model.predict(x, verbose=0)


@pytest.mark.parametrize("name", LAYERS)
def test_a_model_learns_the_same_weights(name, keras, handlers):
    before = handlers()
    expected = after_five_steps(keras, name)
    assert handlers() == before
    with jco.install():
        actual = after_five_steps(keras, name)
    assert handlers() > before
    assert_close(actual, expected)
