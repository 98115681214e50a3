"""Each workload in PyTorch, as a peer and as the judge of our results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.layers.workloads import Workload


def random_arguments(workload: Workload, device: str = "cuda") -> list[torch.Tensor]:
    """A step's cotangent, input and parameters, channels-first."""
    torch.manual_seed(0)
    shapes = [workload.output_shape, workload.input_shape, *workload.parameter_shapes]
    return [
        torch.randn(shape, dtype=getattr(torch, workload.dtype), device=device) for shape in shapes
    ]


def as_stored_in_jax(workload: Workload, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A step's arguments or results, in the layout that the workload has in JAX."""
    if workload.channels_last:
        tensors[:2] = [tensor.movedim(1, -1) for tensor in tensors[:2]]
        tensors[2:3] = [tensor.movedim((0, 1), (-1, -2)) for tensor in tensors[2:3]]
    return [tensor.contiguous() for tensor in tensors]


def transposed_weight(weight: torch.Tensor, workload: Workload) -> torch.Tensor:
    """Between lax's kernel for a transposed convolution and PyTorch's, in either direction."""
    grouped = weight.unflatten(0, (workload.groups, -1)).transpose(1, 2).flatten(0, 1)
    return grouped.flip(list(range(2, weight.ndim))).contiguous()


def _layer(workload: Workload, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
    if workload.op == "lrn":
        return F.local_response_norm(x, workload.size)
    if workload.op == "softmax":
        return F.softmax(x, 1)
    even = [min(pads) for pads in workload.padding]
    if any(low != high for low, high in workload.padding):
        x = F.pad(x, [pad - min(pads) for pads in reversed(workload.padding) for pad in pads])
    name = "conv" if workload.op == "conv_bias_relu" else workload.op
    function = functools.partial(
        getattr(F, f"{name}{len(workload.spatial)}d"), stride=workload.stride, padding=even
    )
    if not parameters:
        return function(x, workload.window)
    y = function(x, *parameters, dilation=workload.dilation, groups=workload.groups)
    return y if workload.has_gradients else y.relu_()


def step_of(workload: Workload, arguments: Sequence[torch.Tensor]) -> Callable[[], Any]:
    """() -> (value, *gradients)"""
    cotangent, *leaves = (tensor.detach() for tensor in arguments)
    if not workload.has_gradients:
        return lambda: (_layer(workload, *leaves),)
    for leaf in leaves:
        leaf.requires_grad_()

    def step() -> tuple[torch.Tensor, ...]:
        value = _layer(workload, *leaves)
        return (value.detach(), *torch.autograd.grad(value, leaves, cotangent))

    return step


def in_each_layout(workload: Workload) -> dict[str, Callable[[], Any]]:
    arguments = random_arguments(workload)
    if workload.op == "conv_transpose":
        arguments[2] = transposed_weight(arguments[2], workload)
    moved = [t.movedim(1, -1).contiguous().movedim(-1, 1) if t.ndim > 1 else t for t in arguments]
    return {
        "channels_first": step_of(workload, arguments),
        "channels_last": step_of(workload, moved),
    }


def expected_results(workload: Workload, device: str = "cuda") -> list[torch.Tensor]:
    """By PyTorch's own kernels, without cuDNN or TF32, in f32 or f64."""
    wide = [t.float() if t.element_size() == 2 else t for t in random_arguments(workload, device)]
    if workload.op == "conv_transpose":
        wide[2] = transposed_weight(wide[2], workload)
    with torch.backends.cudnn.flags(enabled=False):
        results = list(step_of(workload, wide)())
    if workload.op == "conv_transpose":
        results[2] = transposed_weight(results[2], workload)
    return results
