"""Recognises a convolution with its padding, the elementwise work on either side, and moments."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jax_cudnn_ops.adoption.convolution import xla_does_as_well
from jax_cudnn_ops.core.options import current_options
from jax_cudnn_ops.core.problem import Sizes
from jax_cudnn_ops.fusion.graph import Graph, Node, Value
from jax_cudnn_ops.fusion.patterns import layouts, moments, regions
from jax_cudnn_ops.fusion.patterns.moments import Wanted
from jax_cudnn_ops.fusion.patterns.padding import Padding, padding_of
from jax_cudnn_ops.fusion.patterns.regions import Domain, Region
from jax_cudnn_ops.fusion.patterns.subpixel import subpixel_of
from jax_cudnn_ops.fusion.patterns.views import Span, is_float, origin
from jax_cudnn_ops.ops.convolution import fusing
from jax_cudnn_ops.ops.convolution.equation import Equation, read_convolution
from jax_cudnn_ops.pointwise.derivative import all_moving, last_affine, what_to_save
from jax_cudnn_ops.pointwise.program import Extent

CONVOLUTION = "conv_general_dilated"
# Like a square, these end a loss. An epilogue would store both their argument and their result.
_LOSSES = ("abs", "pow", "log", "log1p", "sin", "cos", "erf", "erfc", "atan")


class Layer(NamedTuple):
    """A convolution and all that is recognised around it."""

    node: Node
    equation: Equation | None  # None unless it is a forward pass.
    padding: Padding | None
    prologue: Region
    epilogue: Region
    moments: Wanted | None = None
    phases: int = 1
    may_gain: bool = False
    whole: "Layer | None" = None  # With the prologue and the moments, if this has left them out.

    @property
    def image(self) -> Value:
        return self.padding.source if self.padding else self.node.inputs[0]

    @property
    def is_cropped(self) -> bool:
        """Whether only a part of the image is padded."""
        return bool(self.padding and self.image.aval.size != math.prod(self.padding.shape))


def _forward(node: Node, avals: Sequence[Any], params: dict[str, Any]) -> Equation | None:
    equation = layouts.as_marked(node, read_convolution(*avals, **params))
    problem = equation.problem
    is_plain = problem.kind == "forward" and params["batch_group_count"] == 1
    if not is_plain or equation.conversions[1].role != 1 or problem.sharded_beyond_batch:
        return None
    if problem.uses_tf32 and problem.groups == problem.channels:  # It may be extracting patches.
        return equation.with_problem(precision="highest")
    return equation


def _read(node: Node, padding: Padding | None) -> Equation | None:
    """The convolution as a forward pass, with any padding as its own."""
    (lhs, rhs), params = node.inputs, node.params
    image = lhs.aval
    if padding:
        batch, channel, *spatial = params["dimension_numbers"].lhs_spec
        if any(map(any, (*params["padding"], padding.pads[batch], padding.pads[channel]))):
            return None
        image = image.update(shape=padding.shape)
        params = params | {"padding": [padding.pads[axis] for axis in spatial]}
    equation = _forward(node, (image, rhs.aval, node.output.aval), params)
    return equation and equation.with_problem(padding_mode=padding and padding.mode)


def _is_affine(region: Region) -> bool:
    program = region.program
    return not program or last_affine(program, all_moving(program)) == program.outputs[0]


def _epilogue(
    graph: Graph, start: Node, shape: Sizes, convolution: Node, is_affine: bool = False
) -> Region:
    dtype = convolution.output.aval.dtype

    def suits(region: Region) -> bool:
        if is_affine and not _is_affine(region):
            return False
        if graph.scope.is_under_policy and region.program:
            # Remat would keep both the result and the value that is stored for the derivative.
            saved = what_to_save(region.program, all_moving(region.program), dtype.name)
            if saved.is_needed and not saved.is_result:
                return False
        if not region.last or regions.is_summed(graph, region.last, *_LOSSES):
            return False
        return bool(region.last.output.aval.dtype == dtype)

    domain = Domain.of(shape, convolution.params["dimension_numbers"].out_spec)
    return regions.after(graph, start, domain, suits)


def _prologue(graph: Graph, layer: Layer) -> Region:
    node, image, padding = layer.node, layer.image, layer.padding
    shape = padding.shape if padding else image.aval.shape

    def suits(region: Region) -> bool:
        is_alike = region.source.aval.dtype == node.output.aval.dtype
        return is_alike and not (layer.is_cropped and region.operands)

    consumers = graph.freed_by([node], [image, node.inputs[1]])
    domain = Domain.of(shape, node.params["dimension_numbers"].lhs_spec)
    return regions.before(graph, image, consumers, domain, suits)


def _as_subpixel(graph: Graph, node: Node, epilogue: Region) -> Layer | None:
    assert epilogue.last
    subpixel = subpixel_of(graph, node, epilogue.last)
    if not (subpixel and (equation := _forward(node, subpixel.avals, subpixel.params))):
        return None
    if subpixel.last is not epilogue.last:  # A crop follows.
        if any(spread.port.extent == Extent.FULL for spread in epilogue.spreads):
            return None
        shape = node.output.aval.shape[0], *subpixel.last.output.aval.shape[-2:]
        whole = regions.joined(epilogue, _epilogue(graph, subpixel.last, shape, node))
        epilogue = whole if regions.fits(whole) else epilogue._replace(last=subpixel.last)
    return Layer(
        node, equation, None, Region(node.inputs[0], None), epilogue, phases=subpixel.phases
    )


def _with_programs(layer: Layer, is_ordinary: bool) -> Layer:
    assert layer.equation
    problem = replace(
        layer.equation.problem,
        prologue=layer.prologue.program,
        epilogue=layer.epilogue.program,
        moments=layer.moments and layer.moments.extent,
    )
    may_gain = fusing.may_gain(problem, current_options(), is_ordinary)
    return layer._replace(equation=replace(layer.equation, problem=problem), may_gain=may_gain)


def recognise(graph: Graph, node: Node, is_affine: bool = False) -> Layer | None:
    """With `is_affine`, its epilogue ends before any activation."""
    values = (*node.inputs, node.output)
    if not all(map(is_float, values)) or len({v.aval.dtype for v in values}) > 1:
        return None
    epilogue = _epilogue(graph, node, node.output.aval.shape, node, is_affine)
    alone = _read(node, None)
    if not (layer := _as_subpixel(graph, node, epilogue)):
        padding = padding_of(graph, node.inputs[0])
        if not (equation := padding and _read(node, padding)):
            equation, padding = alone, None
        image = padding.source if padding else node.inputs[0]
        layer = Layer(node, equation, padding, Region(image, None), epilogue)
    if not layer.equation:
        return layer
    is_ordinary = bool(alone and xla_does_as_well(alone))
    plain = _with_programs(layer, is_ordinary)
    wanted = moments.wanted_of(graph, node, epilogue.last) if layer.phases == 1 else None
    whole = _with_programs(
        layer._replace(prologue=_prologue(graph, layer), moments=wanted), is_ordinary
    )
    return whole if whole.may_gain else plain._replace(whole=whole)


def _nearest(graph: Graph, start: Node | None, is_downstream: bool) -> Node | None:
    """The convolution that elementwise nodes and padding lead to."""
    reached = [start] if start else []
    for node in reached:
        if node.name == CONVOLUTION:
            return node
        names = (*regions.ELEMENTWISE, CONVOLUTION, "slice", "rev", "concatenate")
        if is_downstream:
            others = [user for user in graph.users(node.output) if user.name in names]
        else:
            others = [*filter(None, (graph.producer(value, *names) for value in node.inputs))]
        reached += [each for each in others if each not in reached][
            : regions.MOST_NODES - len(reached)
        ]
    return None


def _neighbour(graph: Graph, start: Node | None, is_downstream: bool) -> Layer | None:
    """That convolution's layer, if it may gain."""
    node = _nearest(graph, start, is_downstream)
    layer = node and recognise(graph, node)
    return layer if layer and layer.may_gain else None


def transposed_plane(graph: Graph, x: Value) -> Span | None:
    """A channel's positions, if x comes from a channels-first layer that stores channels last."""
    start = graph.producer(x, *regions.ELEMENTWISE, CONVOLUTION, "concatenate")
    node = _nearest(graph, start, is_downstream=False)
    if not (node and layouts.is_transposed(node)):
        return None
    return Span(1, math.prod(node.output.aval.shape[2:]))


def reads_through(graph: Graph, x: Value, last: Node) -> bool:
    """Whether the nodes from x to `last` will be part of a convolution's prologue."""
    layer = _neighbour(graph, last, is_downstream=True)
    return bool(layer and layer.prologue.program and origin(graph, layer.prologue.source) is x)


def source_of_moments(graph: Graph, x: Value) -> Layer | None:
    """The layer that will give x's moments with x."""
    start = graph.producer(x, *regions.ELEMENTWISE, CONVOLUTION)
    layer = _neighbour(graph, start, is_downstream=False)
    return layer if layer and layer.moments and layer.epilogue.last is start else None


def _prefers_prologues(layer: Layer) -> bool:
    return bool(
        layer.equation and fusing.prefers_prologues(layer.equation.problem, current_options())
    )


def leaving_activation(graph: Graph, layer: Layer) -> Layer:
    """The layer without its activation, if that is better off as the next one's prologue."""
    # Only the derivative gains, and nothing will differentiate a program that is being lowered.
    if graph.scope.is_lowered or not _prefers_prologues(layer):
        return layer
    if _is_affine(layer.epilogue) or layer.phases > 1:
        return layer
    following = _neighbour(graph, layer.epilogue.last, is_downstream=True)
    if not (following and _prefers_prologues(following)):
        return layer
    is_light = all(spread.port.extent != Extent.FULL for spread in following.prologue.spreads)
    is_own = origin(graph, following.prologue.source) is layer.node.output
    affine = is_light and is_own and recognise(graph, layer.node, is_affine=True)
    return affine or layer
