"""Rewrites that state the same operation another way."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_cudnn_ops.problem import Convolution, Problem, SameShape
from jax_cudnn_ops.routes.reference.convolution import apply_epilogue, transposed_filter
from jax_cudnn_ops.routes.rewrites.rewritten import Arrays, Merit, Rewritten, copying_all
from jax_cudnn_ops.routes.tensor_cores import FEW_CHANNELS, on_tensor_cores


def unfused(problem: Problem) -> Rewritten | None:
    """Leaves the bias, residual and activation to XLA."""
    if not (isinstance(problem, Convolution) and problem.has_epilogue):
        return None

    def around(run: Callable[..., Arrays], x: jax.Array, w: jax.Array, *rest: jax.Array) -> Arrays:
        return [apply_epilogue(problem, *run(x, w), *rest)]

    traffic = (2 + problem.residual) * problem.output_tensor.nbytes
    # cuDNN's fast precompiled engines have this epilogue, for plain dense layers.
    fuses_well = (
        problem.bias
        and problem.activation in (None, "relu")
        and on_tensor_cores(problem)
        and (problem.groups, problem.span) == (1, problem.window)
    )
    return Rewritten(problem.bare, Merit.RIVAL if fuses_well else Merit.PREFERRED, traffic, around)


def as_forward(problem: Problem) -> Rewritten | None:
    """An input gradient without stride is a forward convolution with the filter turned round."""
    if not (isinstance(problem, Convolution) and problem.kind == "input_gradient"):
        return None
    if set(problem.stride) != {1}:
        return None
    forward = replace(
        problem,
        kind="forward",
        channels=problem.features,
        features=problem.channels,
        image=problem.output,
        output=problem.image,
        low=tuple(span - 1 - low for span, low in zip(problem.span, problem.low)),
    )

    def around(run: Callable[..., Arrays], dy: jax.Array, w: jax.Array) -> Arrays:
        return run(dy, transposed_filter(w, problem.groups))

    merit = Merit.PREFERRED if problem.groups > 1 else Merit.LAST_RESORT
    if problem.groups == 1 and problem.channels < FEW_CHANNELS <= problem.features:
        merit = Merit.RIVAL  # Its few channels can then be folded as outputs.
    return Rewritten(forward, merit, 2 * problem.filter_tensor.nbytes, around)


def mirrored(problem: Problem) -> Rewritten | None:
    """Reverses the channels, which makes an even LRN window lean the way cuDNN's does."""
    if not (isinstance(problem, SameShape) and problem.function == "lrn" and problem.size % 2 == 0):
        return None

    def around(run: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        (result,) = run(*(jnp.flip(operand, 1) for operand in operands))
        return [jnp.flip(result, 1)]

    leaning = replace(problem, leans_forward=not problem.leans_forward)
    return Rewritten(leaning, Merit.LAST_RESORT, copying_all(problem), around)
