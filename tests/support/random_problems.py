"""Seeded random cases of every operation, each with an independent reference: lax or PyTorch."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.adoption.equations import replacement_for

from support import FLOATS, normal, pick, with_gradients
from support.cases import (
    ACTIVATIONS,
    BOTH,
    Case,
    by_lax,
    by_torch,
    cotangent_of,
    selecting_or_averaging,
    sizes,
    to_last,
)
from support.lax_arguments import (
    extreme_convolution,
    random_convolution,
    random_pool,
    random_transposed_convolution,
)
from support.random_norms import channel_norm, row_norm
from support.random_resampling import grid_sample, interpolate

PADDING_MODES = ("circular", "reflect", "replicate")
OURS = ("auto", "auto", "cudnn")


def root_sum_squares(bilinear):
    return lambda *arrays: [np.sqrt(total) for total in bilinear(*map(np.square, arrays))]


def counted_terms(bilinear, *arrays):
    ones = [np.ones(array.shape) for array in arrays]
    return [int(counts.max(initial=0)) for counts in bilinear(*ones)]


def convolution_case(rng, ours, arrays, bilinear, precision):
    cotangent = cotangent_of(rng, ours, arrays)
    terms = counted_terms(bilinear, cotangent, *arrays)
    return Case(
        ours,
        arrays,
        cotangent,
        bilinear,
        root_sum_squares(bilinear),
        terms,
        BOTH if terms[0] else (),
        tf32=(arrays[0].dtype, precision) == ("float32", None),
        admits_inexact=True,
    )


def drop_in(name, random_arguments, rng, caller=jco):
    *shapes, arguments = random_arguments(rng)
    dtype, precision = pick(rng, *FLOATS), pick(rng, None, "highest")
    ours, theirs = (
        functools.partial(getattr(module, name), **arguments, precision=precision)
        for module in (caller, lax)
    )
    arrays = [normal(rng, shape, dtype) for shape in shapes]
    return convolution_case(rng, ours, arrays, by_lax(theirs), precision)


def conv_case(rng, x_shape, weight_shape, geometry, dtypes=FLOATS, precisions=(None, "highest")):
    """`geometry` is the stride, padding, dilation and groups."""
    dtype, channels_last = jnp.dtype(pick(rng, *dtypes)), pick(rng, False, True)
    activation = pick(rng, None, None, "relu", *[pick(rng, *ACTIVATIONS)] * 2)
    has_kink, precision = "relu" in str(activation), pick(rng, *precisions)
    stride, padding, *rest = geometry
    pads = np.broadcast_to(0 if isinstance(padding, str) else padding, len(x_shape) - 2)
    modes = PADDING_MODES if 0 < pads.max() < min(x_shape[2:]) else ()
    mode = pick(rng, *["zeros"] * 6, *modes)

    def torch_conv(x, weight, bias):
        if mode != "zeros":
            x = F.pad(x, np.repeat(pads[::-1], 2).tolist(), mode)
        geometry = stride, padding if mode == "zeros" else 0, *rest
        return getattr(F, f"conv{len(x_shape) - 2}d")(x, weight, bias, *geometry)

    y_shape = torch_conv(torch.zeros(x_shape), torch.zeros(weight_shape), None).shape
    shapes = {"x": x_shape, "weight": weight_shape}
    shapes |= pick(rng, {}, {"bias": weight_shape[0]}, {"bias": weight_shape[0]})
    shapes |= pick(rng, {}, {"residual": tuple(y_shape)})
    moved = [at for at, name in enumerate(shapes) if channels_last and name in ("x", "residual")]

    def draw(shape):
        # Whole numbers, so that rounding cannot move a sum across a kink.
        return rng.integers(-1, 2, shape) if has_kink else normal(rng, shape) / 3

    def linear(*values):
        given = dict(zip(shapes, values))
        return torch_conv(*values[:2], given.get("bias")) + given.get("residual", 0)

    def ours(*values):
        given = dict(zip(shapes, values))
        extras = {"activation": activation, "residual": given.get("residual")}
        layout = {"precision": precision, "channels_last": channels_last, "padding_mode": mode}
        return nn.conv(*values[:2], given.get("bias"), *geometry, **extras, **layout)

    arrays = [to_last(draw(s).astype(dtype), at in moved) for at, s in enumerate(shapes.values())]
    case = convolution_case(rng, ours, arrays, by_torch(linear, moved), precision)
    if activation is None:
        return case

    def magnitudes(*values):
        # The activation's slope is at most about 1, and moves with the error of the sum before it.
        sums, *gradients = case.magnitudes(*values)
        curves = not has_kink
        return [sums + curves, *(gradient * (1 + curves * sums.max()) for gradient in gradients)]

    exact = by_torch(lambda *values: ACTIVATIONS[activation](linear(*values)), moved)
    terms = [count + case.terms[0] for count in case.terms]
    return dataclasses.replace(
        case, exact=exact, magnitudes=magnitudes, terms=terms, admits_inexact=not has_kink
    )


def conv(rng):
    rank, groups = pick(rng, 1, 2, 2, 3), pick(rng, 1, 1, 2, 8)
    inputs, outputs = pick(rng, 1, 3, 8), pick(rng, 1, 2, 8) * groups
    padding = pick(rng, "same", "valid", 1, sizes(rng, rank, 0, 1, 2, 5))
    stride = 1 if padding == "same" else sizes(rng, rank, 1, 1, 2, 3)
    return conv_case(
        rng,
        (2, inputs * groups, *sizes(rng, rank, 7, 8, 10)),
        (outputs, inputs, *sizes(rng, rank, 1, 2, 3, 4)),
        (stride, padding, sizes(rng, rank, 1, 1, 2), groups),
    )


def real_shapes(rng):
    """Large enough for several blocks, and shaped so that each rewrite and kernel competes."""
    channels, features, groups, window, stride = pick(
        rng,
        (3, 32, 1, (7, 7), 2),
        (3, 48, 1, (4, 4), 4),
        (64, 64, 1, (3, 3), 1),
        (32, 3, 1, (3, 3), 1),
        (16, 16, 1, (3, 3, 3), 1),
        (48, 48, 2, (3, 3), 2),
        (64, 64, 16, (3, 3), 1),
        (40, 40, 40, (5, 5), pick(rng, 1, 2)),
        (8, 8, 8, pick(rng, (7, 7), (17, 17)), 1),
        (24, 48, 24, (31,), 1),
        (1, 1, 1, (201,), 1),
    )
    extents = [(700, 1024), (28, 37, 48), (9, 12)][len(window) - 1]
    return (
        (pick(rng, 3, 4), channels, *sizes(rng, len(window), *extents)),
        (features, channels // groups, *window),
        (stride, [0 if k == stride else k // 2 for k in window], 1, groups),
    )


def real_layer(rng):
    return conv_case(rng, *real_shapes(rng))


def narrow_layer(rng):
    """For the tensor-core route."""
    rank, groups = pick(rng, 1, 2, 2, 2, 3), pick(rng, 1, 1, 1, 2, 5)
    widths = [pick(rng, 8, 16, 24, 32, 33, 48), pick(rng, 2, 3, 6, 8, 16, 20, 32)]
    channels, features = rng.permutation(widths).tolist()
    window = sizes(rng, rank, *[(3, 7, 11), (1, 2, 3, 3, 3, 4), (1, 2, 3, 3)][rank - 1])
    image = sizes(rng, rank, *[(100, 257), (9, 16, 21), (7, 8)][rank - 1])
    stride, dilation = (pick(rng, 1, 1, sizes(rng, rank, 1, 2, most)) for most in (3, 2))
    padding = [pick(rng, 0, k // 2, k // 2, k) for k in window]
    shapes = (pick(rng, 1, 2, 5), groups * channels, *image), (groups * features, channels, *window)
    return conv_case(rng, *shapes, (stride, padding, dilation, groups), FLOATS[:3], [None])


def wide_layer(rng):
    """For the wgmma route."""
    rank = pick(rng, 1, 2, 2, 3)
    channels, features = rng.permutation([pick(rng, 64, 80, 136), pick(rng, 32, 72)]).tolist()
    window = sizes(rng, rank, *[(1, 4, 7), (1, 2, 3, 3), (1, 2)][rank - 1])
    image = sizes(rng, rank, *[(40, 57), (6, 9), (3, 4)][rank - 1])
    stride, dilation = (pick(rng, 1, 1, sizes(rng, rank, 1, 2)) for _ in range(2))
    shapes = (pick(rng, 1, 3), channels, *image), (features, channels, *window)
    geometry = stride, [k // 2 for k in window], dilation, 1
    return conv_case(rng, *shapes, geometry, FLOATS[:3], [None])


def cancelling(rng):
    """Signs alternate along one axis, so partial sums dwarf the whole. In f32 they are exact."""

    def draw(shape, alternates):
        values, axis = rng.integers(1, 8, shape), rng.integers(len(shape))
        signs = (-1) ** np.indices(shape, sparse=True)[pick(rng, axis, -1)]
        return (values * signs if alternates else values).astype(dtype)

    x_shape, w_shape, (stride, padding, _, groups) = real_shapes(rng)
    dtype, channels_last = jnp.dtype(pick(rng, "float16", "bfloat16")), pick(rng, False, True)
    geometry = {"stride": stride, "padding": padding, "groups": groups}
    theirs = functools.partial(getattr(F, f"conv{len(x_shape) - 2}d"), **geometry)
    ours = functools.partial(nn.conv, **geometry, channels_last=channels_last)
    x, w = draw(x_shape, False) / dtype.type(8), draw(w_shape, True)
    y_shape = theirs(torch.zeros(x_shape), torch.zeros(w_shape)).shape
    arrays = [to_last(x.astype(dtype), channels_last), w]
    case = convolution_case(rng, ours, arrays, by_torch(theirs, [0] * channels_last), None)
    cotangent = to_last(draw(y_shape, True), channels_last)
    # XLA's sums are not ours to bound.
    return dataclasses.replace(case, cotangent=cotangent, routes=OURS, admits_inexact=False)


def by_definition(lhs, rhs, dimension_numbers, feature_group_count, batch_group_count, **geometry):
    """lax's convolution in PyTorch. XLA's CPU back end takes minutes over thousands of groups."""
    lhs, rhs = lhs.permute(dimension_numbers.lhs_spec), rhs.permute(dimension_numbers.rhs_spec)
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    # From the last axis, each becomes two: outputs and taps.
    for axis, (stride, pads, spread, dilation) in reversed(
        [*enumerate(zip(*map(geometry.get, names)), 2)]
    ):
        size, taps = lhs.shape[axis], rhs.shape[axis]
        starts = np.arange(0, (size - 1) * spread + 1 + sum(pads) - (taps - 1) * dilation, stride)
        at = starts[:, None] + dilation * np.arange(taps) - pads[0]
        at = np.where((at >= 0) & (at % spread == 0) & (at // spread < size), at // spread, size)
        lhs = F.pad(lhs, (0, 0) * (lhs.ndim - 1 - axis) + (0, 1))
        lhs = lhs.index_select(axis, torch.tensor(at.ravel())).unflatten(axis, at.shape)
    if batch_group_count > 1:
        lhs = lhs.unflatten(0, (batch_group_count, -1)).transpose(0, 1)
    else:
        lhs = lhs.unflatten(1, (feature_group_count, -1))
    outputs, taps = "xyz"[: rhs.ndim - 2], "uvw"[: rhs.ndim - 2]
    both = "".join(o + t for o, t in zip(outputs, taps))
    y = torch.einsum(
        f"ngc{both},gfc{taps}->ngf{outputs}", lhs, rhs.unflatten(0, (lhs.shape[1], -1))
    )
    return y.flatten(1, 2).permute(np.argsort(dimension_numbers.out_spec).tolist())


def extreme(rng):
    *shapes, arguments = extreme_convolution(rng)
    dtype, precision = pick(rng, *FLOATS), pick(rng, None, "highest")
    ours = functools.partial(jco.conv_general_dilated, **arguments, precision=precision)
    exact = by_torch(functools.partial(by_definition, **arguments))
    case = convolution_case(rng, ours, [normal(rng, s, dtype) for s in shapes], exact, precision)
    return dataclasses.replace(case, routes=OURS, may_fall_back=True)


def conv_transpose(rng):
    rank, dtype, groups = pick(rng, 1, 2, 3), pick(rng, *FLOATS), pick(rng, 1, 2, 4, 8)
    inputs, outputs = pick(rng, 1, 4) * groups, pick(rng, 1, 3, 8)
    stride, channels_last = sizes(rng, rank, 1, 2, 3), pick(rng, False, True)
    extra, precision = tuple(int(rng.integers(n)) for n in stride), pick(rng, None, "highest")
    geometry = (stride, sizes(rng, rank, 0, 1, 2), extra, groups, sizes(rng, rank, 1, 1, 2))
    x = to_last(normal(rng, (3, inputs, *sizes(rng, rank, 5, 6)), dtype), channels_last)
    shapes = [(inputs, outputs, *sizes(rng, rank, 1, 2, 3, 4)), *pick(rng, [], [outputs * groups])]

    def theirs(x, w, bias=None):
        return getattr(F, f"conv_transpose{rank}d")(x, w, bias, *geometry)

    def ours(x, w, bias=None):
        layout = {"precision": precision, "channels_last": channels_last}
        return nn.conv_transpose(x, w, bias, *geometry, **layout)

    arrays = [x, *(normal(rng, shape, dtype) for shape in shapes)]
    return convolution_case(rng, ours, arrays, by_torch(theirs, [0] * channels_last), precision)


def random_image(rng, rank):
    shape = (pick(rng, 1, 3), pick(rng, 1, 3, 4, 16), *sizes(rng, rank, 7, 8, 11, 12))
    # Rounded, so that maxima tie.
    return np.round(2 * normal(rng, shape)).astype(jnp.dtype(pick(rng, *FLOATS)))


def random_window(rng, rank):
    window = sizes(rng, rank, 1, 2, 3, 3, 4)
    padding = tuple(int(rng.integers(size // 2 + 1)) for size in window)
    return window, pick(rng, None, 1, 2, sizes(rng, rank, 1, 2, 3, 5)), padding


def pool_case(rng, name, image, arguments, served_by):
    channels_last, rank = pick(rng, False, True), image.ndim - 2

    def ours(x, **more):
        return getattr(nn, name)(x, *arguments, **more, channels_last=channels_last)

    def theirs(x, **more):
        if rank == 1 and name == "avg_pool":  # PyTorch's 1-D form has no divisor_override.
            given = (arguments[0], arguments[1] or arguments[0], arguments[2])
            lifted = [(filler, *np.ravel(size)) for filler, size in zip((1, 1, 0), given)]
            return F.avg_pool2d(x[:, :, None], *lifted, *arguments[3:])[:, :, 0]
        return getattr(F, f"{name}{rank}d")(x, *arguments, **more)

    terms = math.prod(image.shape[2:] if "adaptive" in name else arguments[0])
    x, exact = to_last(image, channels_last), by_torch(theirs, [0] * channels_last)
    case = selecting_or_averaging(rng, ours, x, exact, "avg" in name, terms, served_by)
    if "max" in name:
        found = theirs(torch.tensor(image.astype("float64")), return_indices=True)
        expected = [to_last(tensor.numpy(), channels_last) for tensor in found]
        case.with_indices = functools.partial(ours, return_indices=True), expected
    return case


def max_pool(rng):
    rank = pick(rng, 1, 2, 2, 3)
    dilation, ceil_mode = pick(rng, 1, 1, 1, sizes(rng, rank, 1, 2)), pick(rng, False, False, True)
    arguments = (*random_window(rng, rank), dilation, ceil_mode)
    served_by = BOTH if dilation == 1 and not ceil_mode else ("auto",)
    return pool_case(rng, "max_pool", random_image(rng, rank), arguments, served_by)


def avg_pool(rng):
    rank = pick(rng, 1, 2, 2, 3)
    ceil_mode, divisor = pick(rng, False, False, True), pick(rng, None, None, None, 5)
    arguments = (*random_window(rng, rank), ceil_mode, pick(rng, False, True), divisor)
    served_by = ("auto",) if ceil_mode or divisor else BOTH
    return pool_case(rng, "avg_pool", random_image(rng, rank), arguments, served_by)


def wide_pool(rng):
    size, window = pick(rng, ((1500,), (pick(rng, 64, 700),)), ((20, 27), sizes(rng, 2, 7, 9, 13)))
    shape = (2, pick(rng, 1, 3, 16), *size)
    image = np.round(4 * normal(rng, shape)).astype(jnp.dtype(pick(rng, *FLOATS)))
    arguments = (window, pick(rng, 1, 1, 2, 3), [pick(rng, 0, k // 2) for k in window])
    name, rest = pick(
        rng, ("max_pool", (1, False)), ("avg_pool", (False, pick(rng, False, True), None))
    )
    return dataclasses.replace(
        pool_case(rng, name, image, arguments + rest, BOTH), routes=("auto",)
    )


def adaptive_pool(name, rng):
    rank = pick(rng, 1, 2, 3)
    if rng.integers(6) == 0:
        return pool_case(rng, name, random_image(rng, rank), (1,), ("cudnn",))
    size = pick(rng, 4, (*sizes(rng, rank - 1, None, 1, 2, 3, 15), pick(rng, 2, 3, 5, 15)))
    return pool_case(rng, name, random_image(rng, rank), (size,), ("auto",))


def lax_pool(rng):
    def pool(x):
        return lax.reduce_window(x, *arguments)

    shape, arguments = random_pool(rng)
    x = np.round(2 * normal(rng, shape)).astype(jnp.dtype(pick(rng, *FLOATS)))
    terms = math.prod(arguments[2])
    return selecting_or_averaging(rng, pool, x, by_lax(pool), lax.add in arguments, terms, ())


def max_unpool(rng):
    rank, channels_last = pick(rng, 1, 2, 3), pick(rng, False, True)
    image, geometry = random_image(rng, rank), random_window(rng, rank)
    pooled, indices = getattr(F, f"max_pool{rank}d")(
        torch.tensor(image.astype("float64")), *geometry, return_indices=True
    )
    size = pick(rng, image.shape[2:], image.shape)

    def theirs(x):
        return getattr(F, f"max_unpool{rank}d")(x, indices, *geometry, size)

    def ours(x):
        given = to_last(image, channels_last).shape if size == image.shape else size
        at = to_last(indices.numpy(), channels_last)
        return nn.max_unpool(x, at, *geometry, given, channels_last=channels_last)

    x = to_last(pooled.numpy().astype(image.dtype), channels_last)
    return selecting_or_averaging(rng, ours, x, by_torch(theirs, [0] * channels_last), False, 1, ())


def local_response_norm(rng):
    shape = (2, pick(rng, 1, 3, 20), *sizes(rng, pick(rng, 1, 2, 3), 1, 4, 5))
    size, channels_last = pick(rng, 1, 2, 3, 4, 5, 16), pick(rng, False, True)
    arguments = (size, pick(rng, 1e-4, 0.7), pick(rng, 0.75, 1.5), pick(rng, 1.0, 2))
    x = to_last(normal(rng, shape, pick(rng, *FLOATS)), channels_last)

    def magnitudes(cotangent, x):
        # With k from 1 nothing is amplified, and a gradient draws on its neighbours' cotangents.
        return np.abs(x), np.abs(cotangent).max(-1 if channels_last else 1, keepdims=True)

    def ours(x):
        return nn.local_response_norm(x, *arguments, channels_last=channels_last)

    exact = by_torch(lambda x: F.local_response_norm(x, *arguments), [0] * channels_last)
    served_by = ("cudnn",) if channels_last else BOTH
    return Case(ours, [x], cotangent_of(rng, ours, [x]), exact, magnitudes, [size] * 2, served_by)


def softmax(name, rng):
    shape = sizes(rng, pick(rng, 1, 2, 3, 4), 2, 3, 8, 21, 36)
    axis = int(rng.integers(-len(shape), len(shape)))

    def magnitudes(cotangent, x):
        logarithm, size = F.log_softmax(torch.tensor(x), axis).numpy(), np.abs(cotangent)
        y = np.exp(logarithm)
        if name == "softmax":
            return y, y * (size + (y * size).sum(axis, keepdims=True))
        # The gradient is computed from the rounded logarithm.
        return 1 - logarithm, size + y * (1 - logarithm) * size.sum(axis, keepdims=True)

    x, cotangent = normal(rng, (2, *shape), pick(rng, *FLOATS))
    served_by = BOTH if np.prod(shape[axis:]) // shape[axis] >= 32 else ("cudnn",)
    ours, exact = functools.partial(getattr(nn, name), axis=axis), getattr(F, name)
    exact = by_torch(functools.partial(exact, dim=axis))
    return Case(ours, [x], cotangent, exact, magnitudes, [shape[axis]] * 2, served_by)


def activation(name, rng):
    shape, dtype = pick(rng, (), (37,), (2, 3, 4, 5, 2, 2)), pick(rng, *FLOATS)
    x, cotangent = normal(rng, shape, dtype), normal(rng, shape, dtype)

    def magnitudes(cotangent, x):
        # A slope is computed from the rounded value, which is at most 1.
        return np.full_like(x, name != "relu") / 4, np.abs(cotangent) * (name != "relu")

    exact = by_torch(getattr(torch, name))
    return Case(getattr(nn, name), [x], cotangent, exact, magnitudes, [1, 1], ("cudnn",))


def named(make, *names):
    return {name: functools.partial(make, name) for name in names}


FAMILIES = {
    "conv_general_dilated": functools.partial(drop_in, "conv_general_dilated", random_convolution),
    "lax_conv_transpose": functools.partial(
        drop_in, "conv_transpose", random_transposed_convolution
    ),
    **{
        make.__name__: make
        for make in (conv, real_layer, conv_transpose, max_pool, avg_pool, max_unpool)
    },
    **{make.__name__: make for make in (cancelling, extreme, wide_pool)},
    **named(adaptive_pool, "adaptive_avg_pool", "adaptive_max_pool"),
    "local_response_norm": local_response_norm,
    **named(softmax, "softmax", "log_softmax"),
    **named(activation, "relu", "sigmoid", "tanh"),
    **named(channel_norm, "batch_norm", "group_norm", "instance_norm"),
    **named(row_norm, "layer_norm", "rms_norm"),
    "interpolate": interpolate,
    "grid_sample": grid_sample,
}


def random_case(family, rng):
    return FAMILIES[family](rng)


def case_for_install(rng):
    """One of lax's own functions. XLA's sums are not ours to bound, so it must be left none."""

    def avals(variables):
        return [variable.aval for variable in variables]

    convolutions = (FAMILIES[name] for name in ("conv_general_dilated", "lax_conv_transpose"))
    draw = pick(rng, lax_pool, *(functools.partial(make, caller=lax) for make in convolutions))
    while True:
        case = draw(rng)
        traced = jax.make_jaxpr(with_gradients(case.ours))(case.cotangent, *case.arrays)
        replacements = [
            replacement_for(e.primitive, *map(avals, (e.invars, e.outvars)), e.params)
            for e in traced.eqns
        ]
        sums = [t for t in replacements if t and t.problem.op not in ("max_pool", "min_pool")]
        if sums and not any(t.left or t.problem.is_empty for t in sums):
            return case


def problems_in(case):
    """Those of its value and of its gradients."""
    with jco.options(route="reference"):
        rows = jco.explain(with_gradients(case.ours), case.cotangent, *case.arrays)
    return [row.problem for row in rows]
