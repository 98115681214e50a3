"""Grows the region of elementwise nodes that follows a value, or that leads to one."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jax_cudnn_ops.core.problem import FLOATS, Sizes
from jax_cudnn_ops.fusion.graph import Graph, Node, Value
from jax_cudnn_ops.fusion.patterns.views import (
    Broadcast,
    Span,
    broadcast_from,
    is_float,
    is_plain_array,
    is_reshape,
    is_view,
    origin,
    spans_of,
)
from jax_cudnn_ops.pointwise.derivative import passes_gradient
from jax_cudnn_ops.pointwise.program import MOST_PRIMITIVES, Builder, Extent, Pointwise, Port
from jax_cudnn_ops.pointwise.tracing import READABLE, NotPointwiseError, read_equation

MOST_OPERANDS = 6
TOO_LONG = (
    f"it is longer than {MOST_PRIMITIVES} primitives or has over {MOST_OPERANDS} operands, "
    "so it stays with XLA"
)
MOST_NODES = 3 * MOST_PRIMITIVES  # With reshapes and conversions.
ELEMENTWISE = (*READABLE, "reshape", "squeeze", "broadcast_in_dim")

_SQUARES = ("square", "integer_pow")  # Summed, they are a loss, which no region takes.
_UNREAD = {"acos", "acosh", "asin", "asinh", "atan2", "atanh", "cbrt", "cosh", "sinh", "tan", "rem"}
_UNREAD |= {"bessel_i0e", "bessel_i1e", "digamma", "erf_inv", "igamma", "lgamma", "round", "zeta"}
_UNREAD -= {*READABLE}


class Domain(NamedTuple):
    """Where a tensor's axes lie in row-major order. Reshapes keep that."""

    batch: Sequence[Span]
    positions: Sequence[Span]
    is_batch_first: bool

    @staticmethod
    def of(shape: Sizes, spec: Sequence[int]) -> "Domain":
        """`spec` has the places of the batch, the channels and the spatial axes."""
        batch, channels, *spatial = spec
        return Domain(spans_of(shape, [batch]), spans_of(shape, spatial), batch < channels)


class Spread(NamedTuple):
    """How an operand becomes its port's tensor, with its elements in the layer's own order."""

    port: Port
    small: Sizes
    shape: Sizes

    def __call__(self, array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array.astype(self.port.dtype).reshape(self.small), self.shape)


class Region(NamedTuple):
    source: Value
    last: Node | None
    program: Pointwise | None = None
    operands: Sequence[Value] = ()
    spreads: tuple[Spread, ...] = ()
    is_cut_short: bool = False  # By the limits on its size.


def _without(broadcast: Broadcast, spans: Sequence[Span]) -> Sizes | None:
    """Its shape without those spans, if it is constant along them."""
    sizes = list(broadcast.shape)
    for axis, size in enumerate(broadcast.shape):
        stride = math.prod(broadcast.shape[axis + 1 :])
        for span in spans:
            start, stop = max(stride, span.start), min(stride * size, span.stop)
            if start < stop:
                if (
                    broadcast.small[axis] > 1
                    or start % stride
                    or stop % start
                    or stride * size % stop
                ):
                    return None
                sizes[axis] //= stop // start
    return tuple(sizes)


def _spread(broadcast: Broadcast, dtype: str, domain: Domain | None) -> Spread | None:
    if not broadcast.repeats:
        return Spread(Port(Extent.FULL, dtype), broadcast.small, broadcast.shape)
    if domain and (shape := _without(broadcast, [*domain.batch, *domain.positions])) is not None:
        return Spread(Port(Extent.CHANNEL, dtype), broadcast.small, shape)
    if domain and domain.is_batch_first and (shape := _without(broadcast, domain.positions)):
        return Spread(Port(Extent.SAMPLE, dtype), broadcast.small, shape)
    return None


class _Growing:
    def __init__(self, graph: Graph, source: Value, domain: Domain | None) -> None:
        self._graph, self._source, self._domain = graph, source, domain
        self._builder = Builder()
        self.values = {source: self._builder.input()}
        self._inputs: dict[tuple[int, Spread], int] = {}
        self._operands: dict[int, tuple[Value, Spread]] = {}

    def _operand(self, value: Value, shape: Sizes) -> int:
        if isinstance(value, Var) and value in self.values:
            return self.values[value]
        if (number := self._graph.constant(value)) is not None:
            return self._builder.constant(number)
        source, broadcast = broadcast_from(self._graph, value, shape, through_masks=True)
        dtype = source.aval.dtype.name
        spread = _spread(broadcast, "uint8" if dtype == "bool" else dtype, self._domain)
        if not (spread and dtype in (*FLOATS, "bool") and is_plain_array(source.aval)):
            raise NotPointwiseError
        if (key := (id(source), spread)) not in self._inputs:
            self._inputs[key] = self._builder.input(spread.port)
            self._operands[self._inputs[key]] = source, spread
        return self._inputs[key]

    def add(self, node: Node) -> bool:
        if not _is_elementwise(node, self._source):
            return False
        try:
            arguments = [self._operand(each, node.output.aval.shape) for each in node.inputs]
            value = (
                arguments[0]
                if is_reshape(node)
                else read_equation(self._builder, node.equation, arguments)
            )
        except NotPointwiseError:
            return False
        self.values[node.output] = value
        return True

    def ending_at(self, last: Node) -> Region:
        first, output = self.values[self._source], self.values[last.output]
        if output == first:
            return Region(self._source, last)
        program, inputs = self._builder.finish(first, [output])
        found = [self._operands[each] for each in inputs]
        return Region(
            self._source, last, program, [v for v, _ in found], tuple(s for _, s in found)
        )


def _is_elementwise(node: Node, like: Value) -> bool:
    if node.name not in ELEMENTWISE or len(node.equation.outvars) != 1:
        return False
    is_known = node.name in READABLE or is_reshape(node)
    return is_known and is_plain_array(node.output.aval) and node.output.aval.size == like.aval.size


def fits(region: Region) -> bool:
    length = region.program.length if region.program else 0
    return length <= MOST_PRIMITIVES and len(region.operands) <= MOST_OPERANDS


def is_summed(graph: Graph, node: Node, *functions: str) -> bool:
    """Whether it gives one of these, which only sums read. XLA would store nothing for that."""
    if not graph.producer(origin(graph, node.output), *functions):
        return False
    users = graph.users(node.output)
    while len(users) == 1 and is_view(users[0]):
        users = graph.users(users[0].output)
    return {user.name for user in users} == {"reduce_sum"}


def after(
    graph: Graph, start: Node, domain: Domain | None, accepts: Callable[[Region], bool]
) -> Region:
    """All that is done with a node's result. Without a domain, operands are of full size."""
    growing, members, ends = _Growing(graph, start.output, domain), list[Node](), list[Node]()
    waiting = {start.output: graph.users(start.output)}  # The users that are not members.
    while len(members) < MOST_NODES:
        node = min(
            (user for users in waiting.values() for user in users), key=_position, default=None
        )
        if node is None or not growing.add(node):
            break
        members.append(node)
        waiting = {
            v: left for v, users in waiting.items() if (left := [u for u in users if u is not node])
        }
        if not waiting and is_float(node.output) and not is_summed(graph, node, *_SQUARES):
            ends.append(node)
        waiting[node.output] = graph.users(node.output)
    is_cut_short = len(members) == MOST_NODES
    for region in map(growing.ending_at, reversed(ends)):
        is_cut_short |= not fits(region)
        if fits(region) and passes_gradient(region.program) and accepts(region):
            return region._replace(is_cut_short=is_cut_short)
    return Region(start.output, start, is_cut_short=is_cut_short)


def unread_after(graph: Graph, last: Node) -> str | None:
    """Why a region has ended before an elementwise operation, if that is the reason."""
    for node in graph.users(last.output):
        shapes = node.equation and {v.aval.shape for v in node.equation.outvars if is_float(v)}
        if shapes != {last.output.aval.shape}:
            continue
        if node.name == "custom_vjp_call":
            return "it has a custom_vjp, which no kernel can take"
        if node.name == "custom_jvp_call" and not _Growing(graph, last.output, None).add(node):
            return "its custom_jvp, or the rule of that, is no elementwise expression"
        if node.name in _UNREAD:
            return f"{node.name} is not among the primitives that our kernels have"
    return None


def _position(node: Node) -> int:
    return node.position


def _cone(graph: Graph, end: Value, consumers: Collection[Node]) -> list[Node]:
    """In order, the elementwise nodes that nothing needs but `end`, which only `consumers` do."""
    found, waiting = set(consumers), {graph.producer(end, *ELEMENTWISE)}
    cone: list[Node] = []
    while (nodes := [*filter(None, waiting)]) and len(cone) < MOST_NODES:
        node = max(nodes, key=_position)
        waiting.remove(node)
        if _is_elementwise(node, end) and not graph.users(node.output, found):
            found.add(node)
            cone.append(node)
            waiting |= {graph.producer(value, *ELEMENTWISE) for value in node.inputs}
    return cone[::-1]


def _following(nodes: Sequence[Node], source: Value) -> list[Node]:
    reached, found = {id(source)}, []
    for node in nodes:
        if any(id(value) in reached for value in node.inputs):
            reached.add(id(node.output))
            found.append(node)
    return found


def before(
    graph: Graph,
    end: Value,
    consumers: Collection[Node],
    domain: Domain | None,
    accepts: Callable[[Region], bool],
) -> Region:
    """All that leads to a value, from the source that takes in the most."""
    cone, is_cut_short = _cone(graph, end, consumers), False
    # A mask is an operand, however it was made.
    sources: list[Any] = [end]
    for node in reversed(cone):
        if any(node.output is each for each in sources):
            sources += (v for v in node.inputs if is_float(v) and v.aval.size == end.aval.size)
    options = {v: _following(cone, v) for v in sources[1:] if graph.constant(v) is None}
    for source, nodes in sorted(options.items(), key=lambda option: -len(option[1])):
        growing = _Growing(graph, source, domain)
        if accepts(Region(source, None)) and all(map(growing.add, nodes)):
            region = growing.ending_at(nodes[-1])
            is_cut_short |= not fits(region)
            if fits(region) and passes_gradient(region.program) and accepts(region):
                return (
                    region._replace(is_cut_short=is_cut_short)
                    if region.program
                    else Region(end, None)
                )
    return Region(end, None, is_cut_short=is_cut_short)


def joined(first: Region, second: Region) -> Region:
    """One after the other."""
    builder = Builder()
    value = start = builder.input()
    inputs = [start]
    for program in filter(None, (first.program, second.program)):
        operands = [*map(builder.input, program.operands)]
        (value,) = builder.inline(program, [value, *operands])
        inputs += operands
    whole = builder.with_inputs(inputs, [value]) if value != start else None
    operands, spreads = [*first.operands, *second.operands], first.spreads + second.spreads
    return Region(first.source, second.last, whole, operands, spreads, second.is_cut_short)
