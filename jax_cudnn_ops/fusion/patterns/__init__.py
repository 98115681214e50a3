"""What `optimize` recognises. Each pattern replaces its matches in a graph, and reports them."""

from collections.abc import Callable, Iterator

from jax_cudnn_ops.fusion.fusions import Fusion
from jax_cudnn_ops.fusion.graph import Graph
from jax_cudnn_ops.fusion.patterns import (
    convolution,
    layouts,
    norm,
    padding,
    pooling,
    resizes,
    upsampling,
)

Pattern = Callable[[Graph], Iterator[Fusion]]
# Earlier ones have the first claim on a node.
PATTERNS: dict[str, Pattern] = {
    "zero padding + convolution": padding.fold_zeros,
    "nearest upsampling + convolution": upsampling.fuse_with_convolutions,
    "layout": layouts.mark,
    "norm": norm.fuse,
    "convolution": convolution.fuse,
    "resize": resizes.replace,
    "dilated pool": pooling.replace_dilated,
}
