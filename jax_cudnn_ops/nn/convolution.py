"""Convolution and transposed convolution, as PyTorch defines them."""

import functools
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Sizes
from jax_cudnn_ops.nn.activations import Activation, read_activation
from jax_cudnn_ops.nn.arguments import Padding, Size, WindowedArguments
from jax_cudnn_ops.ops.convolution import padding_modes
from jax_cudnn_ops.ops.convolution.equation import precision_name
from jax_cudnn_ops.ops.convolution.fused_rules import convolve
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.dispatch import dispatch
from jax_cudnn_ops.pointwise.activations import after_addends
from jax_cudnn_ops.pointwise.program import Extent, Port


def _precision(call: WindowedArguments, precision: Any) -> str:
    """Asks lax, which knows the spellings and `jax.default_matmul_precision`."""
    if isinstance(precision, str) and precision.upper() in lax.Precision.__members__:
        precision = precision.lower()
    unit = jax.ShapeDtypeStruct((1, 1), "float32")
    probe = functools.partial(
        lax.conv_general_dilated, window_strides=(), padding=(), precision=precision
    )
    try:
        return precision_name(jax.make_jaxpr(probe)(unit, unit).eqns[-1].params["precision"])
    except ValueError as error:
        raise call.error(f"precision {precision!r} is not one that lax knows") from error


def _read_weight(call: WindowedArguments, groups: Any) -> tuple[int, int, Sizes, int]:
    """The weight's two channel axes and window, and the group count."""
    weight = call.arrays["weight"]
    call.require(weight.ndim == call.rank + 2, "weight must have as many axes as x")
    call.require(0 not in weight.shape[2:], "weight must have a window of at least 1")
    groups = call.integer("groups", groups, 1)
    call.require(weight.shape[0] % groups == 0, f"groups={groups} must divide weight's first axis")
    return weight.shape[0], weight.shape[1], weight.shape[2:], groups


def _check_bias(call: WindowedArguments, outputs: int) -> None:
    if "bias" in call.arrays:
        call.require(call.arrays["bias"].shape == (outputs,), f"bias must have shape [{outputs}]")


def _conv_padding(
    call: WindowedArguments, padding: Any, span: Sizes, stride: Sizes
) -> tuple[Sizes, Sizes]:
    if not isinstance(padding, str):
        return call.padding(padding)
    word = padding.lower()
    call.require(
        word in ("same", "valid"), f"padding must be 'same', 'valid' or sizes, got {padding!r}"
    )
    if word == "valid":
        return call.padding(0)
    call.require(set(stride) == {1}, f"padding='same' needs a stride of 1, got stride {stride}")
    return call.padding([((size - 1) // 2, size // 2) for size in span])


def _padding_mode(
    call: WindowedArguments, padding_mode: Any, low: Sizes, high: Sizes
) -> str | None:
    mode = call.word("padding_mode", padding_mode, ("zeros", *padding_modes.NUMPY_MODES))
    if mode == "zeros" or not any(low + high):
        return None
    for size, pad in zip(call.spatial, map(max, low, high)):
        least = max({"circular": pad, "reflect": pad + 1}.get(str(mode), 1), 1)
        call.require(
            size >= least, f"{mode} padding of {pad} needs an axis of at least {least}, not {size}"
        )
    return mode


def _first_result(problem: Convolution, options: Options, *operands: jax.Array) -> jax.Array:
    return convolve(problem, options, *operands)[0]


def _run(call: WindowedArguments, problem: Convolution, activation: Activation) -> jax.Array:
    """The bare problem, followed by the call's addends and the activation."""
    _, channels, *spatial = problem.results[0].shape
    shape = call.shape_of(channels, tuple(spatial))
    call.broadcast_residual(shape)
    read = read_activation(call, activation, shape, problem.dtype)
    extents = {"bias": Extent.CHANNEL, "residual": Extent.FULL}
    addends = (Port(extents[name], problem.dtype) for name in call.arrays if name in extents)
    problem = replace(problem, epilogue=after_addends(read.program, *addends))
    return read.finish(dispatch(_first_result, problem, *call.arrays.values()))


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Padding | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    channels_last: bool = False,
    padding_mode: str = "zeros",
) -> jax.Array:
    """`activation(conv(x, weight) + bias + residual)`; `weight` is [out, in / groups, *window]."""
    call = WindowedArguments(
        "conv", channels_last, x=x, weight=weight, bias=bias, residual=residual
    )
    features, group_channels, window, groups = _read_weight(call, groups)
    taken = group_channels * groups
    call.require(
        call.channels == taken,
        f"x has {call.channels} channels, but weight and groups={groups} take {taken}",
    )
    _check_bias(call, features)
    strides, dilations = call.sizes("stride", stride), call.sizes("dilation", dilation)
    span = tuple((k - 1) * d + 1 for k, d in zip(window, dilations))
    low, high = _conv_padding(call, padding, span, strides)
    slack = [n + a + b - k for n, a, b, k in zip(call.spatial, low, high, span)]
    call.require(
        all(room >= 0 for room in slack), f"weight's window, spanning {span}, exceeds the padded x"
    )
    output = tuple(room // s + 1 for room, s in zip(slack, strides))
    dtype = call.dtype
    problem = Convolution(
        kind="forward",
        dtype=dtype,
        result_dtype=dtype,
        precision=_precision(call, precision),
        channels_last=call.channels_last,
        batch=call.batch,
        channels=call.channels,
        features=features,
        groups=groups,
        image=call.spatial,
        output=output,
        window=window,
        stride=strides,
        dilation=dilations,
        low=low,
        padding_mode=_padding_mode(call, padding_mode, low, high),
    )
    return _run(call, problem, activation)


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    channels_last: bool = False,
) -> jax.Array:
    """As `conv`, with its adjoint in its place; `weight` is [in, out / groups, *window]."""
    call = WindowedArguments(
        "conv_transpose", channels_last, x=x, weight=weight, bias=bias, residual=residual
    )
    inputs, group_outputs, window, groups = _read_weight(call, groups)
    call.require(
        call.channels == inputs, f"x has {call.channels} channels, but weight takes {inputs}"
    )
    _check_bias(call, group_outputs * groups)
    strides, dilations = call.sizes("stride", stride), call.sizes("dilation", dilation)
    low, high = call.padding(padding)
    extra = call.sizes("output_padding", output_padding, 0)
    call.require(
        all(e < max(s, d) for e, s, d in zip(extra, strides, dilations)),
        f"output_padding {extra} must be below the stride {strides} or the dilation {dilations}",
    )
    axes = zip(call.spatial, strides, window, dilations, low, high, extra)
    image = tuple((n - 1) * s + (k - 1) * d + 1 - a - b + e for n, s, k, d, a, b, e in axes)
    call.require(all(size >= 0 for size in image), f"padding {padding!r} leaves a size of {image}")
    dtype = call.dtype
    problem = Convolution(
        kind="input_gradient",
        dtype=dtype,
        result_dtype=dtype,
        precision=_precision(call, precision),
        channels_last=call.channels_last,
        batch=call.batch,
        channels=group_outputs * groups,
        features=inputs,
        groups=groups,
        image=image,
        output=call.spatial,
        window=window,
        stride=strides,
        dilation=dilations,
        low=low,
    )
    return _run(call, problem, activation)
