"""Gives a model's channels-first layers one layout, so that no transposes lie between them."""

from collections.abc import Iterator

from jax_cudnn_ops.core.options import current_options
from jax_cudnn_ops.fusion.fusions import Fusion
from jax_cudnn_ops.fusion.graph import Graph, Node
from jax_cudnn_ops.fusion.patterns.views import is_float
from jax_cudnn_ops.ops.convolution.equation import Equation, read_convolution
from jax_cudnn_ops.ops.convolution.problem import FEW_CHANNELS, Convolution
from jax_cudnn_ops.ops.convolution.routes import wgmma

_TRANSPOSED = "stored with its channels last"


def is_transposed(convolution: Node) -> bool:
    return convolution.mark is _TRANSPOSED


def as_marked(convolution: Node, equation: Equation) -> Equation:
    return equation.with_problem(channels_last=True) if is_transposed(convolution) else equation


def _channels_first(graph: Graph) -> Iterator[tuple[Node, Convolution]]:
    for node in graph.named("conv_general_dilated"):
        if all(map(is_float, node.inputs)):
            avals = (value.aval for value in (*node.inputs, node.output))
            problem = read_convolution(*avals, **node.params).problem
            if not problem.channels_last:
                yield node, problem


def mark(graph: Graph) -> Iterator[Fusion]:
    """If one layer is faster with its channels last, the others follow. It reports nothing."""
    layers = dict(_channels_first(graph))
    if any(wgmma.wants_channels_last(problem, current_options()) for problem in layers.values()):
        for node, problem in layers.items():
            # A filter of a few channels, such as a loss's blur, lies outside the model.
            if max(problem.channels, problem.features) >= FEW_CHANNELS:
                node.mark = _TRANSPOSED
    yield from ()
