"""The backward pass of a fused layer.

The derivative of its epilogue and moments becomes a prologue of both gradients. The derivative of
its prologue becomes the input gradient's epilogue, which also adds a skip connection's cotangent.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from jax_cudnn_ops.core.arrays import filled, widened
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import HALVES, summed_as
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.convolution import fusing, rules
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.pointwise.derivative import Moving, pullback, what_to_save, with_sums_last
from jax_cudnn_ops.pointwise.evaluation import apply
from jax_cudnn_ops.pointwise.program import Builder, Extent, Pointwise, Port

# The moments add little to each element of a cotangent. If that is a 16-bit number, rounding the
# sum takes off exactly what they added. Scaled by this, and back after the products, it does not.
_OFF_THE_GRID = 0.7548776662


class Layer(NamedTuple):
    problem: Convolution
    options: Options
    moving: Moving
    convolve: Callable[..., Arrays]  # Binds a fused problem.
    # If the source is a last result too: the activation that made it, which may have no steps.
    skip: Pointwise | None = None

    @property
    def moving_before(self) -> Moving:
        return tuple(self.problem.split(self.moving)[2])

    @property
    def moving_after(self) -> Moving:
        return tuple(self.problem.split(self.moving)[3])

    @property
    def moves_source(self) -> bool:
        return self.moving[0] or any(self.moving_before)

    @property
    def moves_filter(self) -> bool:
        return self.moving[1]


class Kept(NamedTuple):
    """From the forward pass. What the gradients do not need is None."""

    source: Any
    filter: Any
    before: Sequence[Any]  # The prologue's operands.
    after: Sequence[Any]  # The epilogue's.
    saved: Any
    result: Any
    mean: Any


class _Bound(NamedTuple):
    """A program with its operands."""

    program: Pointwise | None
    operands: Arrays = ()

    def first_output_alone(self) -> "_Bound":
        if not self.program or self.program.outputs[0] == 0:
            return _Bound(None)
        program, places = self.program.first_output_alone()
        return _Bound(program, [self.operands[place] for place in places])


class _Derivative:
    """Builds the program that takes a cotangent back through another."""

    def __init__(self, dtype: str) -> None:
        self.builder, self._dtype = Builder(), dtype
        self.first = self.builder.input()
        self._arrays: dict[int, jax.Array] = {}
        self._gradients: list[tuple[int, Port]] = []

    def given(self, extent: Extent, array: Any) -> int:
        value = self.builder.input(None if array is None else Port(extent, array.dtype.name))
        self._arrays[value] = array
        return value

    def scaled(self, value: int, factor: float) -> int:
        return (
            value if factor == 1 else self.builder.add("mul", value, self.builder.constant(factor))
        )

    def through(
        self, program: Pointwise, moving: Moving, saved: int, inputs: Sequence[int], arrays: Arrays
    ) -> int:
        """`inputs` are the cotangent and the saved value. Gives the cotangent of value 0."""
        operands = [self.given(port.extent, a) for port, a in zip(program.operands, arrays)]
        value, *others = self.builder.inline(pullback(program, moving, saved), [*inputs, *operands])
        self._gradients = [*zip(others, (p for p, moves in zip(program.operands, moving) if moves))]
        return value

    def finish(self, value: int) -> _Bound:
        # A residual's gradient may be the cotangent itself.
        made = [(v, p) for v, p in self._gradients if p.extent or v != self.first]
        ports = [p._replace(dtype=summed_as(self._dtype)) if p.extent else p for _, p in made]
        outputs = [value, *(v for v, _ in made)]
        program, operands, self._places = with_sums_last(self.builder, self.first, outputs, ports)
        return _Bound(
            None if outputs == [self.first] else program, [self._arrays[v] for v in operands]
        )

    def gradients(self, cotangent: Any, extras: Arrays) -> list[jax.Array]:
        """Of the moving operands, from the program's extras."""
        places, found = iter(self._places), []
        for value, (extent, dtype) in self._gradients:
            each = extras[next(places)] if extent or value != self.first else cotangent
            found.append(
                (each.sum(0) if extent == Extent.CHANNEL < each.ndim else each).astype(dtype)
            )
        return found


def _upstream(
    layer: Layer, kept: Kept, of_moments: Arrays, factor: float
) -> tuple[_Derivative, _Bound]:
    """The program that makes the bare convolution's cotangent, times `factor`."""
    problem, derivative = layer.problem, _Derivative(layer.problem.dtype)
    add, total = derivative.builder.add, derivative.first
    y = derivative.given(Extent.FULL, kept.result)
    if of_moments:
        count = problem.results[0].size // math.prod(kept.mean.shape)
        small = kept.mean, of_moments[0] / count, of_moments[1] * (2 / count)
        mean, shift, slope = (derivative.given(problem.moments or Extent.CHANNEL, a) for a in small)
        total = add("add", total, add("add", add("mul", add("sub", y, mean), slope), shift))
    epilogue = problem.epilogue or Pointwise()
    saved = what_to_save(epilogue, layer.moving_after, problem.result_dtype)
    value = y if saved.is_result else derivative.given(Extent.FULL, kept.saved)
    dz = derivative.through(epilogue, layer.moving_after, saved.value, [total, value], kept.after)
    return derivative, derivative.finish(derivative.scaled(dz, factor))


def _with_skip(layer: Layer, derivative: _Derivative, dx: int, source: int, skipped: Any) -> int:
    """Adds the skip connection's cotangent, and goes back through the source's activation."""
    if layer.skip is None:
        return dx
    if skipped is not None:
        dx = derivative.builder.add("add", dx, derivative.given(Extent.FULL, skipped))
    return derivative.builder.inline(pullback(layer.skip, ()), [dx, source])[0]


def _in_own_pass(layer: Layer, kept: Kept, dx: Any, skipped: Any) -> jax.Array:
    """The same, by XLA."""
    derivative = _Derivative(layer.problem.dtype)
    source = derivative.given(Extent.FULL, kept.source)
    program, operands = derivative.finish(
        _with_skip(layer, derivative, derivative.first, source, skipped)
    )
    return apply(program, dx, *operands)[0].astype(dx.dtype) if program else dx


def _downstream(
    layer: Layer, kept: Kept, factor: float, skipped: Any = None
) -> tuple[_Derivative, _Bound]:
    """The program that takes the prologue's cotangent, times `factor`, to the source's."""
    derivative = _Derivative(layer.problem.dtype)
    # A product, so that no gradient is taken for the cotangent itself, which is never stored.
    first = derivative.builder.add("mul", derivative.first, derivative.builder.constant(1 / factor))
    if not layer.problem.prologue and factor == 1:
        first = derivative.first
    inputs = first, derivative.given(Extent.FULL, kept.source)
    prologue = layer.problem.prologue or Pointwise()
    dx = derivative.through(prologue, layer.moving_before, 0, inputs, kept.before)
    return derivative, derivative.finish(_with_skip(layer, derivative, dx, inputs[1], skipped))


class _Pass(NamedTuple):
    problem: Convolution
    operands: Arrays


def _source_gradient(
    layer: Layer, kept: Kept, dy: Any, upstream: _Bound, downstream: _Bound
) -> _Pass:
    kind = "input_gradient" if layer.problem.kind == "forward" else "forward"
    prologue, operands = upstream.first_output_alone()
    problem = replace(layer.problem.bare, kind=kind, prologue=prologue, epilogue=downstream.program)
    return _Pass(problem, [dy, kept.filter, *operands, *downstream.operands])


def _filter_gradient(layer: Layer, kept: Kept, dy: Any, upstream: _Bound) -> _Pass:
    sides = [(kept.source, _Bound(layer.problem.prologue, kept.before)), (dy, upstream)]
    (image, first), (output, second) = sides if layer.problem.kind == "forward" else sides[::-1]
    programs: dict[str, Any] = {"prologue": first.program, "output_prologue": second.program}
    problem = replace(layer.problem.bare, kind="kernel_gradient", **programs)
    return _Pass(problem, [image, output, *first.operands, *second.operands])


def backward(layer: Layer, kept: Kept, cotangents: Sequence[Any], may_fuse: bool) -> list[Any]:
    """The gradients of the moving operands. A cotangent or a gradient that is zero is None."""
    problem, options = layer.problem, layer.options
    *cotangents, skipped = cotangents if layer.skip else (*cotangents, None)
    like = next((each for each in cotangents if each is not None), None)
    if like is None:
        return [_in_own_pass(layer, kept, skipped, None), *[None] * (sum(layer.moving) - 1)]
    given = cotangents if any(each is not None for each in cotangents[1:]) else cotangents[:1]
    dy, *of_moments = (
        filled(t, 0, like) if c is None else c for c, t in zip(given, problem.results)
    )
    factor = _OFF_THE_GRID if may_fuse and of_moments and problem.dtype in HALVES else 1
    after, upstream = _upstream(layer, kept, of_moments, factor)
    before, downstream = None, _Bound(None)
    if layer.moves_source:
        before, downstream = _downstream(layer._replace(skip=None), kept, factor)

    def is_fused(each: _Pass) -> bool:
        return may_fuse and fusing.own_kernel_competes(each.problem, options)

    def run(each: _Pass) -> Arrays:
        return (layer.convolve if is_fused(each) else rules.unfused)(
            each.problem, options, *each.operands
        )

    def gradients_take(program: Pointwise) -> bool:
        """If either would have XLA store the program's result, the other may as well read that."""
        has_sums = layer.moves_filter and problem.kind == "forward"
        if len(program.extras) > has_sums * len(program.sums):
            return False
        passes = [_filter_gradient(layer, kept, dy, upstream)] if layer.moves_filter else []
        if layer.moves_source and program.outputs[0] != 0:
            passes.append(_source_gradient(layer, kept, dy, upstream, downstream))
        return all(map(is_fused, passes))

    dz, extras = dy, list[jax.Array]()
    if upstream.program and not gradients_take(upstream.program):
        made, *extras = apply(upstream.program, dy, *upstream.operands)
        dz = dy if upstream.program.outputs[0] == 0 else made.astype(problem.dtype)
        upstream = _Bound(None)
    first: list[jax.Array] = []
    of_prologue: list[jax.Array] = []
    if before:
        needs_pass = False
        if layer.skip:
            adding, whole = _downstream(layer, kept, factor, skipped)
            needs_pass = not is_fused(_source_gradient(layer, kept, dz, upstream, whole))
            if not needs_pass:
                before, downstream = adding, whole
        dx, *more = run(_source_gradient(layer, kept, dz, upstream, downstream))
        if needs_pass:
            dx = _in_own_pass(layer, kept, dx, skipped)
        first, of_prologue = [dx] * layer.moving[0], before.gradients(None, more)
    if layer.moves_filter:
        dw, *sums = run(_filter_gradient(layer, kept, dz, upstream))
        first.append(dw if factor == 1 else (widened(dw) / factor).astype(dw.dtype))
        extras = extras or sums
    return [*first, *of_prologue, *after.gradients(dy, extras)]
