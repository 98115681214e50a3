"""Exact rewrites: each turns a problem into one that a route may run, or run faster."""

from collections.abc import Callable

from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.routes.rewrites import framing, restating, storage, widening
from jax_cudnn_ops.routes.rewrites.rewritten import Merit, Rewritten

__all__ = ["REWRITES", "STAGES", "Merit", "Rewrite", "Rewritten"]

Rewrite = Callable[[Problem], Rewritten | None]

# A choice applies at most one rewrite of each stage, in this order. It is stored by their names,
# so rewrites that could once be combined must stay in different stages.
STAGES: tuple[tuple[Rewrite, ...], ...] = (
    (restating.unfused,),
    (framing.trimmed,),
    (restating.as_forward,),
    (storage.in_floats, storage.in_float32),
    (
        storage.features_last,
        widening.as_matrix_product,
        widening.space_to_depth,
        widening.wider_space_to_depth,
        widening.folded_rows,
        widening.folded_outputs,
        widening.merged_groups,
        framing.evenly_padded,
    ),
    (restating.mirrored,),
    (storage.other_layout,),
)
REWRITES = {rewrite.__name__: rewrite for stage in STAGES for rewrite in stage}
