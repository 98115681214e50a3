"""The layers behind tests/stored. They use only the public interface, so any release runs them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

from support import assert_close, in_float64_on_cpu


class Layer(NamedTuple):
    function: Callable
    shapes: list
    dtype: str = "bfloat16"
    route: str = "auto"

    def arguments(self):
        rng = np.random.default_rng(0)
        # Small integers, so that rounding moves no maximum and no sum across zero.
        arrays = [rng.integers(-3, 4, shape).astype(jnp.dtype(self.dtype)) for shape in self.shapes]
        value = jax.eval_shape(self.function, *arrays)
        return [rng.integers(-3, 4, value.shape).astype(value.dtype), *arrays]

    def step(self, cotangent, *arrays):
        with jco.options(route=self.route):
            if self.dtype == "int8":
                return (self.function(*arrays),)
            value, pullback = jax.vjp(self.function, *arrays)
            return (value, *pullback(cotangent))

    def assert_right(self, actual):
        expected = in_float64_on_cpu(self._replace(route="reference").step, *self.arguments())
        assert_close(actual, expected, "float64" if self.dtype == "int8" else None)


def conv(**arguments):
    return functools.partial(nn.conv, **arguments, channels_last=True)


def int8_conv(x, w):
    wide = "int32" if x.dtype == "int8" else None
    return jco.conv_general_dilated(x, w, (1,), "SAME", preferred_element_type=wide)


def lax_max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")


IMAGES, PLANES = (2, 12, 12, 8), (2, 8, 12, 12)
LAYERS = {
    "dense": Layer(conv(padding=1), [(2, 6, 6, 64), (64, 64, 3, 3)]),
    "fused": Layer(conv(activation="relu"), [(2, 6, 6, 64), (64, 64, 3, 3), (64,)], "float16"),
    "unfused": Layer(conv(activation="relu", groups=8), [IMAGES, (8, 1, 3, 3), (8,)], "float32"),
    "depthwise": Layer(conv(stride=2, padding=1, groups=8), [IMAGES, (8, 1, 3, 3)]),
    "large_window": Layer(conv(padding=7, groups=8), [IMAGES, (8, 1, 15, 15)], "float16"),
    "grouped": Layer(conv(groups=4), [(2, 6, 6, 32), (32, 8, 3, 3)]),
    "stem": Layer(conv(stride=2, padding=1), [(2, 16, 16, 3), (16, 3, 3, 3)]),
    "wide_stem": Layer(conv(stride=2, padding=3), [(2, 16, 16, 3), (8, 3, 7, 7)], "float32"),
    "patches": Layer(conv(stride=4), [(2, 16, 16, 3), (16, 3, 4, 4)]),
    "narrow": Layer(conv(padding=1), [IMAGES, (8, 8, 3, 3)], "float32"),
    "to_rgb": Layer(conv(padding=1), [(2, 8, 8, 40), (3, 40, 3, 3)]),
    "causal": Layer(conv(padding=[(2, 0)]), [(2, 20, 64), (64, 64, 3)]),
    "wide_padding": Layer(conv(padding=5), [(2, 20, 64), (64, 64, 3)], "float64"),
    "int8": Layer(int8_conv, [(2, 8, 20), (8, 8, 3)], "int8"),
    "max_pool": Layer(lambda x: nn.max_pool(x, 3, 2, 1, channels_last=True), [IMAGES]),
    "lax_max_pool": Layer(lax_max_pool, [IMAGES], "float32"),
    "avg_pool": Layer(lambda x: nn.avg_pool(x, 3, 2, 1), [PLANES], "float32"),
    "adaptive_pool": Layer(lambda x: nn.adaptive_avg_pool(x, 5), [PLANES], "float16"),
    "softmax": Layer(lambda x: nn.softmax(x, 1), [PLANES], "float32"),
    "lrn": Layer(lambda x: nn.local_response_norm(x, 4, 0.5), [PLANES]),
    "cudnn_max_pool": Layer(lambda x: nn.max_pool(x, 2), [PLANES], "float32", "cudnn"),
    "cudnn_avg_pool": Layer(lambda x: nn.avg_pool(x, 2), [PLANES], "float64", "cudnn"),
    "cudnn_log_softmax": Layer(lambda x: nn.log_softmax(x, 1), [PLANES], "float32", "cudnn"),
    "cudnn_tanh": Layer(nn.tanh, [PLANES], "float32", "cudnn"),
}
