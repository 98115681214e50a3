"""Custom calls made by hand: one sound call to each handler and kernel, and ways to spoil it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.core.custom_call import target_name
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.operation import operation_of
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.ops.convolution.nan_repair import NanRepair, nan_repair
from jax_cudnn_ops.ops.interpolation.routes.kernel import with_tables

from support.programs import fusing

X, W = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((2, 4, 16, 16), (4, 1, 7, 7)))
WIDE_X = jax.ShapeDtypeStruct(X.shape, "float32")


def problem_of(layer, *arrays, **changes):
    with jco.options(route="reference"):
        (row,) = jco.explain(layer, *arrays)
    return dataclasses.replace(row.problem, **changes)


@functools.cache
def sound_calls():
    """By name, a problem and a call that runs it."""
    depthwise = functools.partial(problem_of, lambda x, w: nn.conv(x, w, groups=4), X, W)
    forward, gradient = depthwise(), depthwise(kind="kernel_gradient")
    average = problem_of(lambda x: nn.avg_pool(x, 2), WIDE_X)
    softmax = problem_of(lambda x: nn.softmax(x, 1), WIDE_X)
    narrow = functools.partial(fusing, groups=1, features=8, bias=True)
    rows = problem_of(lambda x: nn.layer_norm(x, 16, activation="gelu", residual=x), X)
    sums = problem_of(nn.instance_norm, X)
    resampled = with_tables(problem_of(lambda x: nn.interpolate(x, 20, mode="linear"), X)).problem
    sampled = functools.partial(problem_of, lambda x: nn.grid_sample(x, x[..., :2]), X)
    served = {
        "row_norm": ("kernel", dataclasses.replace(rows, kind="gradient")),
        "channel_sums": ("kernel", sums),
        "interpolation": ("kernel", resampled),
        "grid_sample": ("kernel", sampled()),
        "grid_sample_image_gradient": ("kernel", sampled(kind="image_gradient")),
        "convolution": ("cudnn", forward),
        "cudnn pooling": ("cudnn", average),
        "cudnn softmax": ("cudnn", softmax),
        "lrn": ("cudnn", problem_of(lambda x: nn.local_response_norm(x, 3), WIDE_X)),
        "activation": ("cudnn", problem_of(nn.tanh, WIDE_X, kind="gradient")),
        "pooling": ("kernel", problem_of(lambda x: nn.max_pool(x, 2), X, kind="argmax")),
        "softmax": ("kernel", softmax),
        "direct": ("kernel", forward),
        "direct_gradient": ("kernel", gradient),
        "banded": ("banded", forward),
        "banded_gradient": ("banded", gradient),
        "tensor_core": ("tensor_core", narrow(forward)),
        "tensor_core_gradient": ("tensor_core", narrow(gradient)),
    }
    calls = {}
    for name, (route_name, problem) in served.items():
        gpu = None if name == "convolution" else Gpu(None, 0, "", 90)
        route = operation_of(problem).route(route_name)
        settings = {"workspace": 0, **route.propose(problem, Options(), gpu)[0]}
        calls[name] = problem, route.call(problem, Options(), settings)
    return calls | {"mend": (NanRepair(**forward.key_fields()), nan_repair(forward).call)}


def _changed(buffers, at, rows=lambda n: n, columns=lambda n: n, dtype=None):
    (slices, elements), old = buffers[at]
    buffers[at] = (rows(slices), columns(elements)), dtype or old


def _other_type(operands, results):
    _changed(results, 0, dtype={"bfloat16": "float16", "float32": "int32"}[results[0][1]])


def _result_as_operand(operands, results):
    operands.append(results.pop(0))
    results[:] = results or [((1, 1), "uint8")]  # JAX drops a call without results.


# Each edits the shapes and types of a call's buffers.
SPOILED_BUFFERS = {
    "a short result": lambda operands, results: _changed(results, 0, columns=lambda n: n - 1),
    "a short operand": lambda operands, results: _changed(operands, -1, columns=lambda n: n - 1),
    "more slices to read than to write": lambda operands, results: _changed(
        operands, 0, rows=lambda n: n + 1
    ),
    "a result of another type": _other_type,
    "an operand in a result's place": _result_as_operand,
    "a result too many": lambda operands, results: results.extend([((1, 1), "uint8")] * 2),
    "no operands": lambda operands, results: operands.clear(),
}


def outcome(name, spoil=lambda operands, results: None, **attributes):
    """The error's text, or "ran"."""
    problem, call = sound_calls()[name]
    attributes = {**call.attributes, **attributes}
    operands, results = (
        [((1, tensor.size), tensor.dtype) for tensor in side]
        for side in (problem.operands, problem.results)
    )
    if workspace := call.attributes["workspace"]:
        results.append(((1, workspace), "uint8"))
    spoil(operands, results)
    typed = {
        key: value if isinstance(value, str) else np.array(value)[()]
        for key, value in attributes.items()
        if value is not None
    }
    shapes = [jax.ShapeDtypeStruct(*result) for result in results]
    custom_call = functools.partial(jax.ffi.ffi_call(target_name(call.family), shapes), **typed)
    try:
        jax.block_until_ready(jax.jit(custom_call)(*(jnp.ones(*buffer) for buffer in operands)))
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    return "ran"
