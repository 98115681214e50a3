"""Norms, by data flow: x times a factor that comes from x's own squares."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params

from jax_cudnn_ops.adoption.equations import ADOPTED
from jax_cudnn_ops.core.jaxprs import opened
from jax_cudnn_ops.fusion.fusions import Fusion, fusion
from jax_cudnn_ops.fusion.graph import Graph, Node, Value
from jax_cudnn_ops.fusion.patterns import channel_norm, layers, row_norm
from jax_cudnn_ops.fusion.patterns.chains import Link, follow, link_of
from jax_cudnn_ops.fusion.patterns.sums import Sum, sums_by_tensor
from jax_cudnn_ops.fusion.patterns.views import TOO_SMALL, is_small, origin, views
from jax_cudnn_ops.sharding.meshes import is_sharded_beyond_batch

_MOST_STEPS_TO_A_FACTOR = 200
_MOST_STEPS_TO_A_PRODUCT = 16
_KEEPING = ("reshape", "transpose", "rev", "convert_element_type", "mul", "broadcast_in_dim")


def _made_from(graph: Graph, sums: list[Sum]) -> set[int]:
    """The values, by identity, that follow from the summed squares within a few steps."""
    reached = [each.node for each in sums if each.power == 2]
    seen: set[Node] = set(reached)
    for node in reached:
        for user in (u for value in node.equation.outvars for u in graph.users(value, seen)):
            if user.equation and len(reached) < _MOST_STEPS_TO_A_FACTOR:
                seen.add(user)
                reached.append(user)
    return {id(value) for node in reached for value in node.equation.outvars}


def _scaling_chain(graph: Graph, x: Value, sums: list[Sum]) -> tuple[list[Link], int] | None:
    """What is done to x, and how many of those links it takes to apply the factor."""
    summing = graph.freed_by(
        [each.node for each in sums], [x, *(v for e in sums for v in (e.center, e.mask))]
    )
    factors = _made_from(graph, sums)
    for view in views(graph, x):
        for node in graph.users(view, summing):
            if (first := link_of(graph, node, view)) and first.operation:
                links = [first, *follow(graph, node.output, summing)]
                for count, link in enumerate(links, 1):
                    if link.operation in ("mul", "div") and id(link.operand) in factors:
                        return links, count
    return None


def _is_of_dense_block(graph: Graph, x: Value) -> bool:
    """Whether it is a concatenation of tensors that another one holds too, as in a DenseNet."""
    if not (node := graph.producer(x, "concatenate")):
        return False
    others = (user for value in (x, *node.inputs) for user in graph.users(value, [node]))
    is_nested = any(graph.producer(value, "concatenate") for value in node.inputs)
    return is_nested or any(user.name == "concatenate" for user in others)


def _takes_a_filter(equation: Any, value: Value) -> bool:
    """Whether it is a convolution with that filter, or a call that has one."""
    name, inputs = equation.primitive.name, equation.invars
    if name in ("conv_general_dilated", ADOPTED) or name.startswith("jco_conv"):
        return len(inputs) > 1 and inputs[1] is value is not inputs[0]
    for body in map(opened, jaxprs_in_params(equation.params)):
        reached = [inner for inner, outer in zip(body.invars[::-1], inputs[::-1]) if outer is value]
        for each in body.eqns if reached else ():
            if used := [v for v in reached if any(v is given for given in each.invars)]:
                if any(_takes_a_filter(each, v) for v in used):
                    return True
                reached += each.outvars * (each.primitive.name in _KEEPING)
    return False


def _is_weight(graph: Graph, x: Value, links: list[Link]) -> bool:
    """Whether the norm's result is a filter, or an argument that becomes a product's second."""
    reached = [links[-1].node.output]
    for value in reached:
        for user in (each for each in graph.users(value) if each.equation):
            is_matrix = user.name == "dot_general" and user.inputs[1] is value is not user.inputs[0]
            if _takes_a_filter(user.equation, value) or (
                is_matrix and graph.is_argument(origin(graph, x))
            ):
                return True
            if user.equation.primitive.name in _KEEPING and len(reached) < _MOST_STEPS_TO_A_PRODUCT:
                reached.append(user.output)
    return False


def _fuse(graph: Graph, sums: list[Sum], links: list[Link], least: int) -> Fusion:
    x, place = sums[0].x, links[least - 1].node
    if _is_weight(graph, x, links):
        return fusion(["weight norm"], place, x, "it is no layer: XLA fuses it with its neighbours")
    if is_small(x):
        return fusion(["norm"], place, x, TOO_SMALL)
    if is_sharded_beyond_batch([x.aval], [0]):
        return fusion(["norm"], place, x, "it is sharded along another axis than the batch")
    if _is_of_dense_block(graph, x):
        return fusion(
            ["norm"], place, x, "our kernels would store a concatenation that XLA does not"
        )
    by_row = row_norm.match(graph, sums, links, least)
    by_channel = channel_norm.match(sums, links, least)
    # Rows of positions do not lie together in a tensor that is stored with its channels last.
    if isinstance(by_row, row_norm.Match) and (
        isinstance(by_channel, str)
        or (
            by_row.last.position >= by_channel.links[-1].node.position
            and not layers.transposed_plane(graph, x)
        )
    ):
        return row_norm.fuse(graph, by_row)
    if isinstance(by_channel, str):
        return fusion(["norm"], place, x, by_row if isinstance(by_row, str) else by_channel)
    return channel_norm.fuse(graph, by_channel)


def fuse(graph: Graph) -> Iterator[Fusion]:
    for sums in sums_by_tensor(graph):
        # An earlier norm may have taken some of these nodes.
        is_whole = all(each.node.name and not each.node.is_dead for each in sums)
        if is_whole and (chain := _scaling_chain(graph, sums[0].x, sums)):
            yield _fuse(graph, sums, *chain)
