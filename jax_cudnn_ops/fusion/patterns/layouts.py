"""Gives a model's channels-first layers one layout, so that no transposes lie between them."""

from collections.abc import Iterator
from dataclasses import replace

from jax_cudnn_ops.adoption.convolution import in_faster_layout
from jax_cudnn_ops.fusion.fusions import Fusion
from jax_cudnn_ops.fusion.graph import Graph, Node
from jax_cudnn_ops.fusion.patterns.views import is_float
from jax_cudnn_ops.ops.convolution.equation import Equation, read_convolution
from jax_cudnn_ops.ops.convolution.problem import FEW_CHANNELS

_TRANSPOSED = "stored with its channels last"


def is_transposed(convolution: Node) -> bool:
    return convolution.mark is _TRANSPOSED


def as_marked(convolution: Node, equation: Equation) -> Equation:
    if not is_transposed(convolution):
        return equation
    return replace(equation, problem=replace(equation.problem, channels_last=True))


def mark(graph: Graph) -> Iterator[Fusion]:
    """If one layer is faster with its channels last, the others follow. It reports nothing."""
    layers = {
        node: read_convolution(*(v.aval for v in (*node.inputs, node.output)), **node.params)
        for node in graph.named("conv_general_dilated")
        if all(map(is_float, node.inputs))
    }
    if any(in_faster_layout(equation) != equation for equation in layers.values()):
        for node, equation in layers.items():
            problem = equation.problem
            # A filter of a few channels, such as a loss's blur, lies outside the model.
            if (
                not problem.channels_last
                and max(problem.channels, problem.features) >= FEW_CHANNELS
            ):
                node.mark = _TRANSPOSED
    yield from ()
