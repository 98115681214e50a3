"""Between two wide f32 layers, an activation is the second one's prologue if it has a gradient."""

import jax
import numpy as np
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops.fusion.fusions import listening

from support import assert_close, fused, in_float64_on_cpu, on_handlers, with_gradients
from support.forcing import fusing_at_any_size
from support.fused_layers import conv, exact_in_tf32, large_operations


def layers(x, w, bias):
    return conv(jax.nn.silu(conv(x, w) + bias), w)


def shapes(image):
    return image, (3, 3, image[-1], image[-1]), image[-1:]


WIDE = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes((32, 32, 32, 128))]


def test_it_is_never_stored():
    assert fused(jco.optimize(layers), *WIDE)[-1].endswith("silu + convolution")
    operations = large_operations(with_gradients(jco.optimize(layers)), WIDE[0], *WIDE)
    assert not {"logistic", "mul"} & set(operations)


def test_in_inference_it_stays_the_first_ones_epilogue():
    with jco.install(), listening() as fusions:
        jax.jit(layers).lower(*WIDE)
    assert [each.pattern for each in fusions if not each.reason] == ["convolution + bias + silu"]


@pytest.mark.parametrize("activation", [jax.nn.silu, jax.nn.gelu])
def test_its_results_are_right(activation):
    def block(x, w, bias):
        return x + conv(activation(conv(x, w) + bias), w)

    image = 2, 6, 6, 64
    arrays = exact_in_tf32(np.random.default_rng(0), image, *shapes(image))
    with fusing_at_any_size():
        assert activation.__name__ in fused(jco.optimize(block), *arrays[1:])[-1]
        actual = on_handlers(with_gradients(jco.optimize(block)), *arrays)
    assert_close(actual, in_float64_on_cpu(with_gradients(block), *arrays), "tf32")
