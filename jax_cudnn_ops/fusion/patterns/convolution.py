"""Replaces each convolution layer by one call, and reports what stays with XLA."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_ops.core.options import current_options
from jax_cudnn_ops.core.problem import Sizes
from jax_cudnn_ops.fusion.fusions import OTHER_TYPE, Fusion, fusion
from jax_cudnn_ops.fusion.graph import Graph
from jax_cudnn_ops.fusion.patterns import moments, regions, skips
from jax_cudnn_ops.fusion.patterns.layers import CONVOLUTION, Layer, leaving_activation, recognise
from jax_cudnn_ops.fusion.patterns.regions import Spread
from jax_cudnn_ops.fusion.patterns.subpixel import by_phase
from jax_cudnn_ops.fusion.patterns.views import origin
from jax_cudnn_ops.ops.convolution import fusing
from jax_cudnn_ops.ops.convolution.equation import Equation
from jax_cudnn_ops.ops.convolution.fused_rules import convolve
from jax_cudnn_ops.ops.convolution.skip import convolve_with_skip
from jax_cudnn_ops.pointwise.activations import words
from jax_cudnn_ops.pointwise.program import Extent, Pointwise

_NOT_FORWARD = "it is a transposed layer, has batch groups, or is sharded beyond the batch"


class _Replacement(NamedTuple):
    """All that is static about it."""

    equation: Equation
    image: Sizes  # The shape of the tensor that is padded.
    padded: Any  # The part of that which is, and its shape as lax's operand.
    result: Sizes
    spreads: tuple[Spread, ...]
    # Of a sub-pixel convolution, and the filter's axes as it is given.
    phases: int
    rhs_spec: Sizes
    # With a skip connection, the activation that made the source. Its argument is a last operand.
    skip: Pointwise | None = None


def _convolution(how: _Replacement, x: jax.Array, w: jax.Array, *operands: jax.Array) -> Any:
    equation, problem = how.equation, how.equation.problem
    image, _, result = equation.conversions

    def as_lhs(array: jax.Array) -> jax.Array:
        array = array.reshape(how.image)
        return (
            lax.slice(array, *zip(*how.padded[0])).reshape(how.padded[1]) if how.padded else array
        )

    def as_operand(place: int, array: jax.Array) -> jax.Array:
        spread, shape = how.spreads[place], problem.operands[2 + place].shape
        is_before = place < len(problem.split(problem.operands)[2])
        array = spread(array)
        if spread.port.extent != Extent.FULL:
            phases = 1 if is_before else how.phases
            return jnp.tile(array.reshape(*shape[:-1], -1), phases)
        if is_before:
            return image.into_role(as_lhs(array), problem.groups)
        sizes = dict(sorted(zip(result.spec, shape))).values()
        return result.into_role(array.reshape(*sizes), problem.groups)

    extras: list[jax.Array] = []

    def run(*pair: jax.Array) -> jax.Array:
        arrays = *pair, *map(as_operand, range(len(how.spreads)), operands)
        if not how.skip:
            y, *extras[:] = convolve(problem, current_options(), *arrays)
            return y
        argument = image.into_role(as_lhs(operands[-1]), problem.groups)
        y, *rest, passed = convolve_with_skip(
            problem, current_options(), how.skip, *arrays, argument
        )
        extras[:] = *rest, image.out_of_role(passed, problem.groups, ()).reshape(x.shape)
        return y

    w = by_phase(w, how.rhs_spec, how.phases) if how.phases > 1 else w
    y = equation.evaluate(run, as_lhs(x), w).reshape(how.result)
    return (y, *extras) if extras else y


def _words(graph: Graph, layer: Layer) -> list[str | None]:
    before: list[str] = words(layer.prologue.program)
    if before and moments.is_taken_of(graph, origin(graph, layer.prologue.source)):
        after_norm = next(
            (n for n, word in enumerate(before) if word not in ("bias", "scale")), None
        )
        before = ["norm", *(before[after_norm:] if after_norm else [])]
    padding = layer.padding and f"{layer.padding.mode} padding"
    found = [*before, padding, "convolution", *words(layer.epilogue.program)]
    return [*found, "moments"] if layer.moments and sum(map(bool, found)) == 1 else found


def _replace(graph: Graph, layer: Layer) -> bool:
    node, padding, last = layer.node, layer.padding, layer.epilogue.last
    assert layer.equation
    assert last
    how = _Replacement(
        layer.equation,
        layer.image.aval.shape,
        padding and (padding.kept, padding.shape),
        last.output.aval.shape,
        layer.prologue.spreads + layer.epilogue.spreads,
        layer.phases,
        node.params["dimension_numbers"].rhs_spec,
    )
    source = layer.prologue.source
    others = node.inputs[1], *layer.prologue.operands, *layer.epilogue.operands
    replaced = functools.partial(graph.replace, last, _convolution, extras=2 * bool(layer.moments))
    members = graph.freed_by([last], [source, *others])
    skip = None if layer.is_cropped else skips.skip_from(graph, source, members, last)
    if skip:
        activation, argument = skips.activation_of(graph, skip, last)
        inputs = skip.start, *others, argument
        if not replaced([how._replace(skip=activation)], *inputs, passed=skip.start):
            skip = None
    if not (skip or replaced([how], source, *others)):
        return False
    if skip:
        for user in skip.users:
            graph.redirect(user, skip.start, last.equation.outvars[-1])
    if layer.moments:
        moments.supply(graph, layer.moments, *last.equation.outvars[1:3])
    return True


def _misses(graph: Graph, layer: Layer) -> Iterator[tuple[list[str | None], str]]:
    """What stays with XLA around a layer, and why."""
    has_prologue = layer.whole and layer.whole.prologue.program
    left = layer.whole if has_prologue else None if layer.may_gain else layer
    if left and sum(map(bool, found := _words(graph, left))) > 1:
        problem = left.equation and left.equation.problem
        yield found, fusing.why_no_gain(problem, current_options()) if problem else _NOT_FORWARD
    if layer.may_gain and (layer.prologue.is_cut_short or layer.epilogue.is_cut_short):
        yield ["convolution", "elementwise expression"], regions.TOO_LONG
    elif layer.epilogue.last and (unread := regions.unread_after(graph, layer.epilogue.last)):
        yield ["convolution", "activation"], unread


def fuse(graph: Graph) -> Iterator[Fusion]:
    for node in graph.named(CONVOLUTION):
        if not (layer := recognise(graph, node)):
            continue
        layer = leaving_activation(graph, layer)
        x, found = node.inputs[0], _words(graph, layer)
        misses = [fusion(words, node, x, reason) for words, reason in _misses(graph, layer)]
        if layer.may_gain:
            reason = None if _replace(graph, layer) else OTHER_TYPE
            yield fusion(found, node, x, reason)
        yield from misses
