"""Batch, group and instance norms. Their sums and their last pass are replaced separately.

The small arithmetic between the two stays as the user wrote it, with its running averages and
collectives.
"""

import functools
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_cudnn_ops.core.arrays import widened
from jax_cudnn_ops.core.options import current_options
from jax_cudnn_ops.core.problem import Sizes
from jax_cudnn_ops.fusion.fusions import OTHER_TYPE, Fusion, fusion
from jax_cudnn_ops.fusion.graph import Graph, Node, Value
from jax_cudnn_ops.fusion.patterns import layers, moments
from jax_cudnn_ops.fusion.patterns.chains import Link, epilogue_of_norm
from jax_cudnn_ops.fusion.patterns.skips import Activated
from jax_cudnn_ops.fusion.patterns.sums import Sum
from jax_cudnn_ops.fusion.patterns.views import Broadcast, Span, broadcast_from, collapsed, spans_of
from jax_cudnn_ops.ops.norm import FEWEST_SUMMED, rules
from jax_cudnn_ops.ops.norm.problem import ChannelNorm
from jax_cudnn_ops.pointwise.activations import words
from jax_cudnn_ops.pointwise.derivative import all_moving, what_to_save
from jax_cudnn_ops.pointwise.program import Extent, between


class Match(NamedTuple):
    sums: list[Sum]
    summed: Span
    links: list[Link]
    scaled: Span  # Along which every operand of those is constant.


def _longest_span(each: Sum) -> Span:
    """Within a sample, so that devices can share the batch."""
    sample = math.prod(each.x.aval.shape[1:])
    spans = spans_of(each.shape, [a for a in each.axes if sample % math.prod(each.shape[a:]) == 0])
    return max(spans, key=lambda span: span.length, default=Span(1, 1))


def _constant_part(span: Span, broadcasts: list[Broadcast]) -> Span:
    cuts = {cut for each in broadcasts for varying in each.varying for cut in varying}
    cuts = {*span, *(cut for cut in cuts if span.start < cut < span.stop)}
    parts = (Span(*ends) for ends in zip(sorted(cuts), sorted(cuts)[1:]))
    constant = (part for part in parts if all(b.is_constant_along(part) for b in broadcasts))
    return max(constant, key=lambda part: part.length, default=Span(1, 1))


def _is_affine(links: list[Link], factor: Link) -> bool:
    """Whether they are (x - center) * factor * weight + offsets.

    Any other scale would have to be moved past a sum, or be inverted, and could then overflow.
    """
    names = [("mul" if each is factor else each.operation) for each in links if each.operation]
    return bool(
        re.fullmatch(r"(sub |add )?((mul ){1,2}(add |sub |sub_from )*)?", " ".join([*names, ""]))
    )


def match(sums: list[Sum], links: list[Link], least: int) -> Match | str:
    """At least so many links must be taken. Text says why there is no match."""
    span = next(_longest_span(each) for each in sums if each.power == 2)
    if span.length < FEWEST_SUMMED:
        return "it sums too few neighbouring positions within a sample"
    taken = [each for each in sums if _longest_span(each) == span]
    if not all(each.broadcast is None or each.broadcast.is_constant_along(span) for each in taken):
        return "its center varies along the summed axes"
    best = None
    for count, link in enumerate(links, 1):
        if not _is_affine(links[:count], links[least - 1]):
            if count <= least:
                return "it is scaled in a way that could overflow if that were reordered"
            break
        part = _constant_part(span, [each.broadcast for each in links[:count] if each.operation])
        if part.length < FEWEST_SUMMED:
            if count <= least or (link.operation == "mul" and link.broadcast.repeats):
                return "its factor varies along the summed axes, and those are not the last"
            break
        best = Match(taken, span, links[:count], part)
    assert best
    return best


def _problem(
    x: Value, span: Span, plane: Span | None, small: Iterable[Broadcast | None]
) -> ChannelNorm:
    """It sums over the batch too, if that is so of all the small arrays that it takes or gives."""
    batch, dtype = x.aval.shape[0], x.aval.dtype.name
    samples = Span(x.aval.size // batch, x.aval.size)
    return ChannelNorm(
        kind="forward",
        dtype=dtype,
        result_dtype=dtype,
        batch=batch,
        outer=x.aval.size // (batch * span.stop),
        positions=span.axes_of(x.aval.shape),
        inner=span.start,
        plane=plane.axes_of(x.aval.shape) if plane and span.is_made_of(plane) else (),
        over_batch=batch > 1 and all(each.is_constant_along(samples) for each in small if each),
    )


def _spans(problem: ChannelNorm) -> list[Span]:
    return spans_of(problem.shape, list(problem.axes))


def _as_sums(problem: ChannelNorm, broadcast: Broadcast, array: jax.Array) -> jax.Array:
    shape, dtype, _ = problem.sums
    return broadcast.without(array.astype(dtype), *_spans(problem)).reshape(shape)


def _sum(
    problem: ChannelNorm,
    shape: Sizes,
    axes: Sizes,
    dtype: Any,
    broadcast: Broadcast | None,
    mean: jax.Array,
    *of_squares: jax.Array,
) -> jax.Array:
    """One of the user's sums. That of squares also takes the variance, and any center."""
    terms = mean
    if of_squares:
        center = _as_sums(problem, broadcast, of_squares[1]) if broadcast else 0
        terms = of_squares[0] + jnp.square(mean - center)
    left = collapsed(shape, *_spans(problem))
    return (terms.reshape(left).sum(axes) * problem.count).astype(dtype)


def _composed(
    steps: Iterable[tuple[str, jax.Array]], zeros: jax.Array
) -> tuple[jax.Array, list[jax.Array], jax.Array]:
    """Steps that are `_is_affine`, as a center, factors and an offset."""
    center, factors, offset = zeros, list[jax.Array](), zeros
    for number, (operation, operand) in enumerate(steps):
        if operation in ("mul", "div"):
            factors.append(operand if operation == "mul" else 1 / operand)
        elif operation == "sub_from":
            factors[0], offset = -factors[0], operand - offset
        elif number == 0:
            center = operand if operation == "sub" else -operand
        else:
            offset = offset + operand if operation == "add" else offset - operand
    return center, factors, offset


def _norm(
    problem: ChannelNorm,
    steps: tuple[tuple[str, Broadcast], ...],
    shape: Sizes,
    x: jax.Array,
    wide: jax.Array,
    *operands: jax.Array,
) -> jax.Array:
    given = ((name, _as_sums(problem, b, operand)) for (name, b), operand in zip(steps, operands))
    center, factors, offset = _composed(given, jnp.zeros(*problem.sums[:2]))
    x, wide, *others = (a.reshape(problem.shape) for a in (x, wide, *operands[len(steps) :]))
    arrays = x, wide, center, functools.reduce(jnp.multiply, factors), offset, *others
    return rules.affine(problem, current_options(), *arrays, factors=factors).reshape(shape)


def _masked_moments(
    problem: ChannelNorm,
    broadcast: Broadcast | None,
    x: jax.Array,
    wide: jax.Array,
    mask: jax.Array,
    *center: jax.Array,
) -> Any:
    given = [_as_sums(problem, broadcast, *center)] if broadcast else []
    return moments.of_masked(problem, x, wide, mask, *given)


def _replace_sums(
    graph: Graph, found: Match, first: Node, wide: Value, plane: Span | None
) -> Node | None:
    """Gives the node that takes the moments of all of x, if a sum needs those."""
    x = found.sums[0].x
    summing = _problem(
        x, found.summed, plane, (b for e in found.sums for b in (e.result, e.broadcast))
    )
    is_needed = any(each.mask is None for each in found.sums)
    node = moments.take(graph, first, summing, x, wide) if is_needed else None
    known: dict[Any, Sequence[Value]] = {None: node.equation.outvars} if node else {}
    for each in found.sums:
        center, broadcast = [each.center] * bool(each.broadcast), each.broadcast
        key: Any = None
        if each.mask is not None:
            # The zeros that a mask leaves would swamp a variance, so the center is taken off first.
            source, spread = broadcast_from(graph, each.mask, each.mask.aval.shape)
            key = (id(source), spread), broadcast and (id(each.center), broadcast)
            if key not in known:
                inputs = x, wide, each.mask, *center
                known[key] = graph.insert(each.node, _masked_moments, [summing, broadcast], *inputs)
            center, broadcast = [], None
        mean, variance = known[key]
        static = summing, each.shape, tuple(each.axes), each.node.output.aval.dtype, broadcast
        graph.replace(each.node, _sum, static, mean, *[variance, *center] * (each.power == 2))
    return node


def _is_left_to_convolutions(graph: Graph, x: Value, last: Node) -> bool:
    """Whether the next layer's prologue will normalise, and the gradient be no less accurate."""
    if not layers.reads_through(graph, x, last):
        return False
    if x.aval.dtype.itemsize > 2:
        return True
    # Stored in 16 bits, x's cotangent would lose the small part that comes through the moments.
    layer = layers.source_of_moments(graph, x)
    return layer is not None and all(s.port.extent != Extent.FULL for s in layer.epilogue.spreads)


def _activated(problem: ChannelNorm, *static: Hashable) -> Activated | None:
    if not (program := problem.epilogue):
        return None
    saved = what_to_save(program, all_moving(program), problem.result_dtype)
    if not saved.is_result:
        return None
    before = replace(problem, epilogue=between(program, 0, saved.value) if saved.value else None)
    return Activated(between(program, saved.value, program.outputs[0]), _norm, (before, *static))


def fuse(graph: Graph, found: Match) -> Fusion:
    x, last = found.sums[0].x, found.links[-1].node
    first = min(found.sums[0].node, last, key=lambda node: node.position)
    (wide,) = [x] if x.aval.dtype.itemsize > 2 else graph.insert(first, widened, (), x)
    plane = layers.transposed_plane(graph, x)
    taking = _replace_sums(graph, found, first, wide, plane)
    ending, links = epilogue_of_norm(graph, last), [e for e in found.links if e.operation]
    report = functools.partial(fusion, ["norm", *words(ending.program)], links[0].node, x)
    if _is_left_to_convolutions(graph, x, last):
        return report()
    if taking:
        taking.mark = taking.mark._replace(is_through_convolution=False)
    assert ending.last
    result = ending.last.output.aval
    problem = replace(
        _problem(x, found.scaled, plane, (link.broadcast for link in links)),
        result_dtype=result.dtype.name,
        epilogue=ending.program,
    )
    steps = tuple((link.operation, link.broadcast) for link in links)
    inputs = x, wide, *(link.operand for link in links), *ending.operands
    is_done = graph.replace(ending.last, _norm, (problem, steps, result.shape), *inputs)
    if is_done:
        ending.last.mark = _activated(problem, steps, result.shape)
    return report(None if is_done else OTHER_TYPE)
