"""A block in PyTorch, on channels-last memory."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.blocks.blocks import Block
from benchmarks.blocks.flax_blocks import EPS

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": functools.partial(nn.GELU, "tanh"),
}


def _layer(block: Block, name: str, *sizes: str) -> nn.Module:
    channels, rank = block.shape[-1], block.rank
    if name == "depthwise":
        convolution = nn.Conv1d(channels, channels, int(sizes[1]), groups=channels)
        return nn.Sequential(nn.ZeroPad1d((int(sizes[1]) - 1, 0)), convolution)
    if name == "conv":
        mode = sizes[2].replace("same", "zeros")
        return getattr(nn, f"Conv{rank}d")(
            channels, *map(int, sizes[:2]), 1, "same", padding_mode=mode
        )
    if name in ("nearest", "linear"):
        return nn.Upsample(scale_factor=2, mode=name.replace("linear", "bilinear"))
    norms: dict[str, Callable[[], nn.Module]] = {
        "batch_norm": lambda: getattr(nn, f"BatchNorm{rank}d")(channels, EPS),
        "group_norm": lambda: nn.GroupNorm(int(sizes[0]), channels, EPS),
        "instance_norm": lambda: getattr(nn, f"InstanceNorm{rank}d")(channels, EPS, affine=True),
        "layer_norm": lambda: nn.LayerNorm(channels, EPS),
        "rms_norm": lambda: nn.RMSNorm(channels, EPS),
    }
    return (norms | _ACTIVATIONS)[name]()


class Chain(nn.Module):
    """It takes and gives tensors whose last axis is the channels."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.steps = block.steps
        self.layers = nn.ModuleDict(
            {step: _layer(block, *step.split()) for step in block.steps if step != "add"}
        )
        # With parameters of x's type PyTorch has its fastest kernels, and needs no autocast.
        self.to(getattr(torch, block.dtype))

    def forward(self, x: torch.Tensor, *added: torch.Tensor) -> torch.Tensor:
        for step in self.steps:
            if step == "add":
                x = x + added[0]
            elif step in ("layer_norm", "rms_norm"):
                x = self.layers[step](x)
            else:
                x = self.layers[step](x.movedim(-1, 1)).movedim(1, -1)
        return x
