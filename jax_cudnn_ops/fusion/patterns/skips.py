"""A skip connection that starts at a convolution's input.

It is passed through the layer, whose input gradient then adds the skip's cotangent. No pass does.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from jax_cudnn_ops.fusion.graph import Graph, Node, Value
from jax_cudnn_ops.fusion.patterns import moments
from jax_cudnn_ops.fusion.patterns.views import is_reshape
from jax_cudnn_ops.pointwise.program import Pointwise


class Activated(NamedTuple):
    """Marks a node that ends in an activation whose slope follows from its result."""

    activation: Pointwise
    # function(*static, *inputs), of the node's inputs, makes the activation's argument.
    function: Callable[..., Any]
    static: Sequence[Hashable]


class Skip(NamedTuple):
    start: Value
    users: list[Node]  # Those that follow the layer.
    has_all_users: bool  # Whether nothing else reads it, but the layer.


def skip_from(graph: Graph, source: Value, members: Collection[Node], last: Node) -> Skip | None:
    """Of a layer with that source and those nodes, which a replacement of `last` will free."""
    # Nothing will differentiate a program that is being lowered, and remat would keep a copy.
    if graph.scope.is_lowered or graph.scope.is_under_policy:
        return None
    own = set(members)
    while (node := graph.producer(source, "reshape", "broadcast_in_dim")) and is_reshape(node):
        if graph.users(source, own):
            break
        source = node.inputs[0]
        own.add(node)
    others = graph.users(source, own)
    later = [user for user in others if user.position > last.position]
    # The moments' derivative needs a pass anyway, and that adds the cotangents too.
    if not later or moments.is_taken_of(graph, source):
        return None
    # A concatenation's cotangent is a slice, which XLA would store in a slow pass and not add.
    if any(user.name == "concatenate" for user in later):
        return None
    return Skip(source, later, later == others)


def activation_of(graph: Graph, skip: Skip, last: Node) -> tuple[Pointwise, Value]:
    """The activation whose slope the input gradient can apply too, and its argument."""
    node = graph.producer(skip.start, "")
    # Another user would have the node's own backward pass run as well.
    if not (skip.has_all_users and node and isinstance(node.mark, Activated)):
        return Pointwise(), skip.start
    activation, function, static = node.mark
    sharding = skip.start.aval.sharding
    return activation, graph.insert(last, function, static, *node.inputs, sharding=sharding)[0]
