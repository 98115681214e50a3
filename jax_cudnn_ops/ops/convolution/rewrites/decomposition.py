"""Rewrites into a bare convolution and some plain JAX."""

from collections.abc import Callable
from dataclasses import replace

import jax

from jax_cudnn_ops.core.rewrite import Priority, Rewritten
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.convolution.problem import FEW_CHANNELS, Convolution
from jax_cudnn_ops.ops.convolution.reference import (
    activated_image,
    transposed_filter,
    with_epilogue,
)


def activated_first(problem: Convolution) -> Rewritten | None:
    """Leaves the image's activation to XLA."""
    if not problem.input_activation:
        return None

    def around(run: Callable[..., Arrays], x: jax.Array, *others: jax.Array) -> Arrays:
        return run(activated_image(problem, x), *others)

    traffic = 2 * problem.image_tensor.nbytes
    return Rewritten(problem.without_input_activation, Priority.NORMAL, traffic, around)


def unfused(problem: Convolution) -> Rewritten | None:
    """Leaves the bias, residual and activation to XLA, or the bias's gradient."""
    if not problem.has_epilogue:
        return None

    def around(run: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        return with_epilogue(problem, *run(*operands[:2]), *operands)

    traffic = (1 + (problem.kind == "forward") + problem.residual) * problem.output_tensor.nbytes
    # cuDNN's fast precompiled engines have this epilogue, for plain dense layers.
    fuses_well = (
        problem.bias
        and problem.kind == "forward"
        and problem.activation in (None, "relu")
        and problem.suits_tensor_cores
        and (problem.groups, problem.span) == (1, problem.window)
    )
    return Rewritten(
        problem.without_epilogue,
        Priority.NORMAL if fuses_well else Priority.PREFERRED,
        traffic,
        around,
    )


def as_forward(problem: Convolution) -> Rewritten | None:
    """An input gradient without stride is a forward convolution with the filter turned round."""
    if problem.kind != "input_gradient" or set(problem.stride) != {1}:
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

    priority = Priority.PREFERRED if problem.groups > 1 else Priority.LAST_RESORT
    if problem.groups == 1 and problem.channels < FEW_CHANNELS <= problem.features:
        priority = Priority.NORMAL  # Its few channels can then be folded as outputs.
    return Rewritten(forward, priority, 2 * problem.filter_tensor.nbytes, around)


def as_circular_forward(problem: Convolution) -> Rewritten | None:
    """The same holds with circular padding, where that keeps the image's size."""
    is_periodic = problem.padding_mode == "circular" and problem.image == problem.output
    step = as_forward(problem) if is_periodic else None
    return step and replace(step, priority=Priority.NORMAL)
