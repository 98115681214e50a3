"""What `optimize` recognises. Each pattern replaces its matches in a graph, and reports them."""

from jax_cudnn_ops.adoption.patterns import convolution, norm, padding, pooling, upsampling

# Earlier ones have the first claim on a node.
PATTERNS = (
    norm.fuse,
    padding.fold_zeros,
    upsampling.fuse_with_convolutions,
    convolution.fuse,
    upsampling.replace_resizes,
    pooling.replace_dilated,
)
