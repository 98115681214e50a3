"""The rewrites of a convolution, in their stages."""

from jax_cudnn_ops.core.rewrite import Rewrite
from jax_cudnn_ops.ops.convolution.rewrites import decomposition, padding, storage, widening

STAGES = (
    (Rewrite(decomposition.activated_first),),
    (Rewrite(padding.padded), Rewrite(decomposition.as_circular_forward)),
    (Rewrite(decomposition.unfused, first_release_number=1),),
    (Rewrite(padding.trimmed, first_release_number=1),),
    (Rewrite(decomposition.as_forward, first_release_number=1),),
    (
        Rewrite(storage.in_floats, first_release_number=1),
        Rewrite(storage.in_float32, first_release_number=1),
    ),
    (
        Rewrite(widening.as_matrix_product, first_release_number=2),
        Rewrite(widening.space_to_depth, version=2),
        Rewrite(widening.wider_space_to_depth, first_release_number=2),
        Rewrite(widening.folded_rows, first_release_number=2),
        Rewrite(widening.folded_outputs, first_release_number=2),
        Rewrite(padding.evenly_padded, first_release_number=1),
    ),
    (
        Rewrite(storage.features_last, first_release_number=1),
        Rewrite(storage.other_layout, first_release_number=1),
    ),
)
