"""Sees through reshapes and broadcasts, by where elements lie in row-major order."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jax_cudnn_ops.core.problem import FLOATS, Sizes
from jax_cudnn_ops.fusion.graph import Graph, Node, Value

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "copy")
# With fewer, a step's time goes to its launches, of which XLA needs no more than we do.
FEWEST_BYTES = 2**18
TOO_SMALL = "it is so small that XLA's own fusion is as fast"


class Span(NamedTuple):
    """Neighbouring axes: the stride of the last, and that of the axis before the first."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop // self.start

    def overlaps(self, other: "Span") -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)

    def is_made_of(self, inner: "Span") -> bool:
        return self.start == inner.start and self.stop % inner.stop == 0

    def axes_of(self, shape: Sizes) -> Sizes:
        """Its length, cut where the axes of that shape meet."""
        strides = (math.prod(shape[axis:]) for axis in range(len(shape)))
        cuts = {*self, *(n for n in strides if n % self.start == self.stop % n == 0)}
        return tuple(a // b for a, b in itertools.pairwise(sorted(cuts, reverse=True)))


def collapsed(shape: Sizes, *spans: Span) -> list[int]:
    """The shape with 1 for each of those axes."""
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return [
        1 if any(span.start <= stride < span.stop for span in spans) else size
        for size, stride in zip(shape, strides)
    ]


def spans_of(shape: Sizes, axes: list[int]) -> list[Span]:
    """Of some axes, with neighbours merged, the innermost first. Unit axes count for nothing."""
    spans: list[Span] = []
    for axis in sorted((axis for axis in axes if shape[axis] > 1), reverse=True):
        start = math.prod(shape[axis + 1 :])
        merged = spans.pop().start if spans and spans[-1].stop == start else start
        spans.append(Span(merged, start * shape[axis]))
    return spans


class Broadcast(NamedTuple):
    """How an array, given the shape `small`, is repeated to `shape`."""

    small: Sizes
    shape: Sizes

    @property
    def varying(self) -> list[Span]:
        return spans_of(self.shape, [axis for axis, size in enumerate(self.small) if size > 1])

    @property
    def repeats(self) -> bool:
        return self.small != self.shape

    def is_constant_along(self, span: Span) -> bool:
        strides = {math.prod(self.shape[axis:]) for axis in range(len(self.shape) + 1)}
        return set(span) <= strides and not any(map(span.overlaps, self.varying))

    def without(self, array: jax.Array, *spans: Span) -> jax.Array:
        """The array, repeated along every axis but those of spans along which it is constant."""
        return jnp.broadcast_to(array.reshape(self.small), collapsed(self.shape, *spans))


def is_plain_array(aval: Any) -> bool:
    """Whether it is of a known size, and in device memory."""
    return (
        isinstance(aval, jax.core.ShapedArray)
        and all(isinstance(size, int) and size > 0 for size in aval.shape)
        and aval.memory_space == jax.memory.Space.Device
        and not (aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced)
    )


def is_float(value: Value) -> bool:
    """Whether patterns take it: a plain array of floats, and no literal."""
    aval = value.aval
    return isinstance(value, Var) and is_plain_array(aval) and aval.dtype.name in FLOATS


def is_small(value: Value) -> bool:
    return value.aval.size * value.aval.dtype.itemsize < FEWEST_BYTES


def is_reshape(node: Node) -> bool:
    """Whether it leaves every element where it is."""
    if node.name not in _RESHAPES:
        return False
    order = list(node.params.get("broadcast_dimensions", ()))
    return (
        len(node.inputs) == 1
        and node.inputs[0].aval.size == node.output.aval.size
        and (node.name != "reshape" or node.params["dimensions"] is None)
        and order == sorted(order)
    )


def is_rounding(node: Node) -> bool:
    """Whether it converts between floats that are summed in the same type."""
    if node.name != "convert_element_type":
        return False
    types = {node.inputs[0].aval.dtype.name, node.output.aval.dtype.name}
    return types <= set(FLOATS[:3]) or types == {"float64"}


def is_view(node: Node) -> bool:
    """Whether its result holds the same numbers in the same order."""
    if not is_rounding(node):
        return is_reshape(node)
    return node.output.aval.dtype in (node.inputs[0].aval.dtype, jnp.float32)


def origin(graph: Graph, value: Value) -> Value:
    """The value of which this one is a view."""
    while (node := graph.producer(value, "convert_element_type", *_RESHAPES)) and is_view(node):
        value = node.inputs[0]
    return value


def before_batching(graph: Graph, value: Value) -> Value:
    """A convolution's operand, before a cast, and before `vmap` merged its leading axes."""
    sample = value.aval.shape[1:]
    while node := graph.producer(value, "convert_element_type", *_RESHAPES):
        keeps_samples = node.inputs[0].aval.shape[1:][-len(sample) :] == sample
        if not (keeps_samples and (is_reshape(node) or is_rounding(node))):
            break
        value = node.inputs[0]
    return value


def views(graph: Graph, value: Value) -> Iterator[Value]:
    yield value
    for node in filter(is_view, graph.users(value)):
        yield from views(graph, node.output)


def broadcast_from(
    graph: Graph, value: Value, shape: Sizes, through_masks: bool = False
) -> tuple[Value, Broadcast]:
    """The smallest array of which an operand, in an operation of that shape, is a repetition."""
    axes = list(range(value.aval.ndim))
    while node := graph.producer(value, "broadcast_in_dim", "convert_element_type", "pvary"):
        placed = list(node.params.get("broadcast_dimensions", range(len(axes))))
        is_mask = through_masks and node.inputs[0].aval.dtype == bool
        converts = node.name == "convert_element_type" and not (is_view(node) or is_mask)
        if placed != sorted(placed) or converts:
            break
        value, axes = node.inputs[0], [axes[axis] for axis in placed]
    sizes = dict(zip(axes, value.aval.shape))
    return value, Broadcast(tuple(sizes.get(axis, 1) for axis in range(len(shape))), shape)
