"""Seeded random blocks in plain JAX: layers that `optimize` fuses, and look-alikes.

A layer is a function of x, of a source of parameters, and of the channel axis.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support import normal, pick
from support.stateful_layers import FRAMEWORKS, with_state


@jax.custom_jvp
def relu(x):
    """It has the name and the values of JAX's, and another derivative."""
    return jnp.maximum(x, 0)


relu.defjvp(lambda primals, tangents: (relu(*primals), *tangents))


@jax.jit
def silu(x):
    return x * jax.nn.sigmoid(1.702 * x)


@jax.custom_vjp
def tanh(x):
    return jnp.tanh(x)


tanh.defvjp(lambda x: (tanh(x), None), lambda _, g: (-g,))

# Each with the name under which it is fused, or None.
SMOOTH = [
    (jax.nn.silu, "silu"),
    (lambda x: jax.nn.sigmoid(x) * x, "silu"),
    (jax.nn.gelu, "gelu_tanh"),
    (functools.partial(jax.nn.gelu, approximate=False), "gelu"),
    (jax.nn.elu, "elu"),
    (jnp.tanh, "tanh"),
    (jax.nn.sigmoid, "sigmoid"),
    (silu, None),
    (tanh, None),
    (lambda x: jnp.where(x > 0, x, 0.5 * jnp.expm1(2 * jnp.where(x > 0, 0, x))), None),
    (lambda x: x * lax.stop_gradient(jax.nn.sigmoid(x)), None),
]
KINKED = [
    (jax.nn.relu, "relu"),
    (jax.nn.relu6, "relu6"),
    (functools.partial(jax.nn.leaky_relu, negative_slope=0.25), "leaky_relu"),
    (lambda x: jnp.where(x > 0, x, 0.125 * x), "leaky_relu"),
    (relu, None),
    (functools.partial(jax.nn.elu, alpha=0.5), None),
    (lambda x: jnp.maximum(x, 0), "relu"),
    (lambda x: jnp.maximum(x, 0.1), None),
    (functools.partial(jax.nn.leaky_relu, negative_slope=-0.5), None),
]


def mean(x, axes):
    return x.mean(axes, keepdims=True)


SPELLINGS = [
    lambda x, axes: (x - mean(x, axes)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-2),
    lambda x, axes: (c := x - mean(x, axes)) / jnp.sqrt(mean(c * c, axes) + 0.1),
    lambda x, axes: (x - (m := mean(x, axes))) * (mean(x**2, axes) - m**2 + 1e-2) ** -0.5,
    lambda x, axes: (
        x * (r := lax.rsqrt(x.var(axes, ddof=1, keepdims=True) + 0.1)) - mean(x, axes) * r
    ),
    lambda x, axes: lax.rsqrt(mean(jnp.square(x), axes) + 1e-2) * x,
    lambda x, axes: x / jnp.sqrt(jnp.sum(x**2.0, axes, keepdims=True) + 1),
]
NEAR_SPELLINGS = [
    lambda x, axes: (x - mean(x, axes)) / (x.std(axes, keepdims=True) + 0.1),
    lambda x, axes: (
        (x - lax.stop_gradient(mean(x, axes))) / jnp.sqrt(x.var(axes, keepdims=True) + 0.1)
    ),
    lambda x, axes: x * lax.stop_gradient(lax.rsqrt(mean(x * x, axes) + 0.1)),
    lambda x, axes: (x - mean(x, axes)) * lax.rsqrt(mean(x * x, axes) + 0.1),
    lambda x, axes: (mean(x, axes) - x) * lax.rsqrt(mean(x**4, axes) + 0.1),
    lambda x, axes: (x - 0.5 * mean(x, axes)) * lax.rsqrt(x.var(axes, keepdims=True) + 0.1),
    lambda x, axes: (x - mean(x, 0)) * lax.rsqrt(mean(jnp.square(x - mean(x, 0)), axes) + 0.1),
    lambda x, axes: x * lax.rsqrt(mean(x * jnp.tanh(x), axes) + 0.1),
    lambda x, axes: (c := x - mean(x, axes)) * lax.rsqrt(mean(c * c, axes) + 0.1) + jnp.sin(c),
    lambda x, axes: x * lax.rsqrt(mean(x * x, axes) + 0.1) + mean(x, axes) * jnp.cos(x),
]


def by_channel(x, new, axis):
    return new(x.shape[axis]).reshape([-1 if n == axis else 1 for n in range(x.ndim)])


def norm(kind, spelling, is_affine, x, new, axis):
    spatial = tuple(n for n in range(1, x.ndim) if n != axis)
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    if kind == "group":
        grouped = wide.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :])
        y = spelling(grouped, tuple(n for n in range(1, grouped.ndim) if n != axis)).reshape(
            x.shape
        )
    else:
        y = spelling(wide, {"batch": (0, *spatial), "instance": spatial, "layer": (axis,)}[kind])
    return (y * by_channel(x, new, axis) + by_channel(x, new, axis) if is_affine else y).astype(
        x.dtype
    )


def scaled(w, terms):
    """By a power of two. XLA hands such a factor to cuDNN as an f32, even in f64."""
    return w * 0.5 ** round(math.log2(terms) / 2)


def convolution(window, stride, padding, groups, x, new, axis):
    rank, terms = x.ndim - 2, 8 // groups * window ** (x.ndim - 2)
    spatial = "DHW"[-rank:]
    layout = f"NC{spatial}" if axis == 1 else f"N{spatial}C"
    w = scaled(new(*[window] * rank, 8 // groups, 8), terms)
    numbers = layout, f"{spatial}IO", layout
    return lax.conv_general_dilated(x, w, [stride] * rank, padding, None, None, numbers, groups)


def transposed(window, stride, padding, x, new, axis):
    w = scaled(new(window, 8, 8), 8 * window / stride)
    layout = "NCW" if axis == 1 else "NWC"
    return lax.conv_transpose(x, w, [stride], padding, dimension_numbers=(layout, "WIO", layout))


def cropped(start, stop, x, new, axis):
    return lax.slice_in_dim(x, start, stop, axis=3 - axis)


def per_spatial_axis(x, axis, value, otherwise):
    return [otherwise if n in (0, axis) else value for n in range(x.ndim)]


def padded(mode, pads, x, new, axis):
    return jnp.pad(x, per_spatial_axis(x, axis, pads, (0, 0)), mode)


def upsampled(how, factor, x, new, axis):
    factors = per_spatial_axis(x, axis, factor, 1)
    if how == "tile":
        return jnp.tile(x, factors)
    if how == "repeat":
        return functools.reduce(lambda x, n: x.repeat(factors[n], n), range(x.ndim), x)
    return jax.image.resize(x, np.multiply(x.shape, factors).tolist(), how)


def pooled(x, new, axis):
    return lax.reduce_window(x, 0.0, lax.add, per_spatial_axis(x, axis, 3, 1), [1] * x.ndim, "SAME")


def frozen_norm(x, new, axis):
    center, variance, bias = (by_channel(x, new, axis) for _ in range(3))
    return (x - center) * lax.rsqrt(variance**2 + 0.5) + bias


def at_zero_temperature(x, new, axis):
    return jnp.tanh(x / (0 * new(1).sum())) ** 2


def with_a_dead_value(x):
    x.std(), jnp.linalg.norm(x * x.mean())
    return x


def closing_over(step):
    """The step closes over its parameters, and a rule over a value that is traced."""

    def closed(decorator, x, *parameters):
        @decorator
        def function(x):
            factor = jnp.tanh(lax.stop_gradient(parameters[0]).ravel()[0] ** 2 + 1)
            damped = jax.custom_vjp(lambda y: y)
            damped.defvjp(lambda y: (y, None), lambda _, g: ((g * factor).astype(g.dtype),))
            return damped(step(x, *parameters))

        return function(x)

    return lambda decorator: functools.partial(closed, decorator)


def once(step):
    return lambda *arrays: lax.scan(lambda _, __: (None, step(*arrays)), None, length=1)[1][0]


def either(step):
    return lambda *arrays: lax.cond(arrays[0].sum() < np.inf, step, lambda *a: -step(*a), *arrays)


def by_sample(step):
    return lambda x, *rest: jax.vmap(step, (0, *[None] * len(rest)))(x[None], *rest)[0]


@dataclasses.dataclass
class Program:
    decorated: Callable  # Gives the function, with a decorator somewhere inside it.
    arrays: list
    cotangent: np.ndarray
    fused: list  # Words that some fusion must hold.
    unfused: list  # Words that none may.


def random_transposed_layers(rng):
    """With a crop or a padding that may or may not keep the stride's phases whole."""
    stride = pick(rng, 2, 3, 4)
    geometry = pick(rng, 1, 2, 2, 3) * stride + pick(rng, 0, 0, 0, 1), stride
    crop = pick(rng, (0, None), (0, -stride), (0, -stride), (stride, -2 * stride), (1, -1))
    return [
        functools.partial(transposed, *geometry, pick(rng, "VALID", "VALID", "VALID", "SAME")),
        pick(rng, lambda x, *rest: x + by_channel(x, *rest), frozen_norm),
        functools.partial(cropped, *crop),
    ]


def random_layers(rng, rank, axis, is_exact, has_temperature):
    layers, fused, unfused = [], [], []
    if is_transposed := rank == 1 and rng.integers(2):
        layers += random_transposed_layers(rng)
    if convolves := not is_transposed and rng.integers(4) > 0:
        geometry = pick(rng, 2, 3, 3), pick(rng, 1, 1, 1, 2), "SAME", pick(rng, 1, 1, 1, 2, 8)
        before = pick(rng, None, "padding", "upsampling")
        if rng.integers(2):  # The input is exact, so it stays on its side of a kink.
            first, name = pick(rng, *KINKED)
            layers.append(lambda x, *_: first(x))
            is_taken = name and before is None
            fused += [f"{name} + convolution"] * bool(is_taken)
        if before == "padding":
            mode = pick(rng, "wrap", "reflect", "edge", "symmetric", "constant")
            layers.append(functools.partial(padded, mode, pick(rng, (2, 2), (2, 0), (1, 2))))
            geometry = (*geometry[:2], "VALID", geometry[3])
            word = "zero padding" if mode == "constant" else "padding"
            (unfused if mode == "symmetric" else fused).append(word)
        elif before == "upsampling":
            how = pick(rng, "repeat", "nearest", "linear", "tile", "cubic")
            layers.append(functools.partial(upsampled, how, pick(rng, 2, 2, 3)))
            is_nearest = how in ("repeat", "nearest") and geometry[1] == 1
            (fused if is_nearest else unfused).append("upsampling + convolution")
        layers.append(functools.partial(convolution, *geometry))
        layers += pick(rng, [], [lambda x, *rest: x + by_channel(x, *rest)], [frozen_norm])
    is_known = convolves and "upsampling + convolution" not in fused and frozen_norm not in layers
    if not (convolves or is_transposed) or rng.integers(2):
        kind = pick(rng, "batch", "group", "instance", *["layer"] * 2 * (axis != 1))
        spelling = pick(rng, *pick(rng, SPELLINGS, SPELLINGS, NEAR_SPELLINGS))
        layers.append(functools.partial(norm, kind, spelling, pick(rng, False, True, True)))
        fused += ["norm"] * (spelling in SPELLINGS)
        # That one subtracts after it has scaled, so a weight cannot be moved into the same pass.
        is_known = spelling in SPELLINGS and spelling is not SPELLINGS[3]
    if has_temperature:
        layers.append(at_zero_temperature)
        is_known = False
    if rng.integers(2):
        layers.append(lambda x, new, axis: new(*x.shape) + x)
        fused += ["residual"] * is_known
    # Rounding would move values across a kink.
    function, name = pick(rng, *SMOOTH, *KINKED * is_exact * 2)
    layers.append(lambda x, *_: function(x))
    fused += [name] * (is_known and name is not None)
    unfused += ["elu", "silu", "sigmoid"] * (name is None)  # A scaled tanh is still called one.
    return layers + pick(rng, [], [], [], [pooled]), fused, unfused


HAZARDS = ["dead values", "literals", "closed-over tracers", "zero rows", "flat image"]
HAZARDS += ["zero scales", "zero temperature", "mixed types", "skip connection", *FRAMEWORKS]


def random_hazards(rng, dtype):
    """What real programs have, and tidy ones lack."""
    # Frameworks keep their state in f32, and a 16-bit sum is often exactly zero.
    barred = {"float64": {"mixed types", *FRAMEWORKS}, "float32": {"mixed types"}}
    allowed = [name for name in HAZARDS if name not in barred.get(dtype, {"zero temperature"})]
    return set(rng.choice(allowed, pick(rng, 0, 1, 2, 3)).tolist())


def random_array(rng, shape, dtype, hazards, is_first):
    array = normal(rng, shape)
    if is_first and "flat image" in hazards:
        array[:] = 64
    elif len(shape) > 2 and shape[-1] == 8 and shape[-2] > 1 and "flat image" in hazards:
        # As a Laplacian does, such a filter turns a flat image into zeros.
        array = np.round(2 * array)
        array[..., 0, :] -= array.sum(-2)
    if is_first and "zero rows" in hazards:
        array[-1] = 0
    if len(shape) == 1 and "zero scales" in hazards:
        array[::2] = 0
    return array.astype("float32" if len(shape) == 1 and "mixed types" in hazards else dtype)


def random_program(rng, dtype, hazards=frozenset()):
    rank, is_last = pick(rng, 1, 2, 2, 3), pick(rng, False, True, True)
    spatial = [pick(rng, *[(15, 24), (6, 8), (5,)][rank - 1])] * rank
    shape, axis = ((2, *spatial, 8), rank + 1) if is_last else ((2, 8, *spatial), 1)
    # Those put values on a kink, where the last bit decides the side.
    is_exact = dtype == "float64" and not hazards & {"flat image", "zero rows", "zero scales"}
    layers, fused, unfused = random_layers(rng, rank, axis, is_exact, "zero temperature" in hazards)
    if "mixed types" in hazards:
        fused = [word for word in fused if word in ("norm", "padding")]
    if dtype.endswith("16"):  # Summed taps would be rounded.
        unfused += [word for word in fused if "upsampling" in word]
        fused = [word for word in fused if word not in unfused]

    def block(x, new):
        first = x
        for layer in layers:
            x = layer(x, new, axis).astype(x.dtype)
            x = with_a_dead_value(x) if "dead values" in hazards else x
        if "skip connection" in hazards:
            x = jnp.flip(x, 0) + jnp.resize(first, x.shape)
        return x / jnp.linalg.norm(jnp.ones(1, x.dtype)) if "literals" in hazards else x

    def draw(*shape):
        arrays.append(random_array(rng, shape, jnp.dtype(dtype), hazards, not arrays))
        return jnp.asarray(arrays[-1])

    def step(x, *parameters):
        remaining = iter(parameters)
        return block(x, lambda *_: next(remaining))

    arrays = []
    y = jax.eval_shape(lambda: block(draw(*shape), draw))
    wrap = pick(rng, *[lambda step: step] * 4, jax.jit, jax.checkpoint, once, either, by_sample)
    if frameworks := sorted(hazards & FRAMEWORKS.keys()):
        decorated = functools.partial(with_state, FRAMEWORKS[frameworks[0]], wrap(step))
    elif "closed-over tracers" in hazards and len(arrays) > 1:
        decorated = closing_over(wrap(step))
    else:
        decorated = operator.methodcaller("__call__", wrap(step))
    return Program(decorated, arrays, normal(rng, y.shape, dtype), fused, unfused)
