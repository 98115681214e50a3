"""`jax.image.resize`. JAX's is a dense matrix product for each axis, or its gradient a scatter."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jax_cudnn_ops.core.arrays import widened
from jax_cudnn_ops.core.jaxprs import opened, without_dead_code
from jax_cudnn_ops.core.problem import Sizes
from jax_cudnn_ops.core.route import first_reason
from jax_cudnn_ops.fusion.fusions import OTHER_TYPE, Fusion, fusion
from jax_cudnn_ops.fusion.graph import Graph, Node
from jax_cudnn_ops.fusion.patterns.views import TOO_SMALL, is_float, is_plain_array, is_small
from jax_cudnn_ops.ops.dispatch import dispatch
from jax_cudnn_ops.ops.interpolation.problem import Interpolation
from jax_cudnn_ops.ops.interpolation.rules import interpolate
from jax_cudnn_ops.sharding.meshes import is_sharded_beyond_batch

# By the names of JAX's methods, the most common first.
_MODES = {
    "LINEAR": "linear",
    "CUBIC": "cubic",
    "LANCZOS3": "lanczos3",
    "LANCZOS5": "lanczos5",
    "CUBIC_PYTORCH": "bicubic",
    "AREA": "box",
}
# JAX finds positions in f32, so on a longer axis it does not just repeat each element.
_LONGEST_EXACT_AXIS = 2**21
# For each step of the largest factor. With fewer, too few threads share the long sums.
FEWEST_ELEMENTS_A_FACTOR = 8
_UNKNOWN = "its method is unknown, or vmap has mapped another axis than the first"


class Resize(NamedTuple):
    mode: str
    antialias: bool
    source: Sizes
    shape: Sizes
    first_axis: int  # Where the result has it. Under `vmap`, JAX's products may move it.

    @property
    def changed(self) -> dict[int, tuple[int, int]]:
        """By axis, the sizes before and after."""
        return {
            n: pair for n, pair in enumerate(zip(self.source, self.shape)) if pair[0] != pair[1]
        }

    @property
    def axes(self) -> range:
        return range(min(self.changed), max(self.changed) + 1)

    @property
    def is_exact(self) -> bool:
        return all(max(pair) <= _LONGEST_EXACT_AXIS for pair in self.changed.values())

    @property
    def only_repeats(self) -> bool:
        is_whole = not any(m % n for n, m in self.changed.values())
        return self.mode == "nearest" and self.first_axis == 0 and is_whole and self.is_exact


def _traced(aval: Any, shape: Sizes, name: str, antialias: bool, precision: Any) -> tuple[str, int]:
    """The text of JAX's call, and its first axis. A shape that lacks that axis means `vmap`."""
    method = jax.image.ResizeMethod[name]

    def resize(x: jax.Array) -> jax.Array:
        return jax.image.resize(x, shape, method, antialias, precision)

    traced = jax.make_jaxpr(jax.vmap(resize) if len(shape) < aval.ndim else resize)(aval)
    call, *transposes = traced.eqns
    first_axis = transposes[0].params["permutation"][0] if transposes else 0
    return str(without_dead_code(call.params["jaxpr"])), first_axis


def _is_resize(node: Node) -> bool:
    is_named = node.params["name"] == "_resize"
    return is_named and len(node.inputs) == len(node.equation.outvars) == 1


def _why_unreadable(node: Node) -> str | None:
    (x,), y = node.inputs, node.output
    if isinstance(x, Literal) or not (is_plain_array(x.aval) and is_float(y)):
        return "it gives no floats of a known size"
    if x.aval.ndim != y.aval.ndim:
        return _UNKNOWN
    if is_sharded_beyond_batch([x.aval], [0]):  # JAX cannot trace every method on such a type.
        return "it is sharded along another axis than the batch"
    return None


def _readings(x: Any, result: Sizes) -> Iterator[tuple[Sizes, int]]:
    """The shapes that the caller may have asked for, each with where the first axis went."""
    if result[0] == x.shape[0] or not any(x.sharding.spec.partitions):
        yield result, 0
    for at in (at for at, size in enumerate(result) if size == x.shape[0]):
        yield (*result[:at], *result[at + 1 :]), at


def resize_in(node: Node) -> Resize | None:
    """Of a call to jit. It is one of JAX's if tracing that method gives the same equations."""
    if not _is_resize(node) or _why_unreadable(node):
        return None
    x, jaxpr = node.inputs[0].aval, node.params["jaxpr"]
    precisions = [e.params["precision"] for e in opened(jaxpr).eqns if "precision" in e.params]
    names = [name for name in _MODES if name in jax.image.ResizeMethod.__members__]
    ways = itertools.product(names, (True, False)) if precisions else [("NEAREST", False)]
    text, precision = str(without_dead_code(jaxpr)), next(iter(precisions), None)
    for (name, antialias), (asked, at) in itertools.product(
        ways, _readings(x, node.output.aval.shape)
    ):
        shape = x.shape[: x.ndim - len(asked)] + asked
        if shape != x.shape and _traced(x, asked, name, antialias, precision) == (text, at):
            shrinks = name != "AREA" and any(m < n for n, m in zip(x.shape, shape))
            return Resize(_MODES.get(name, "nearest"), antialias and shrinks, x.shape, shape, at)
    return None


def _picks_by_rounding(size: int, count: int) -> bool:
    """Whether a nearest input depends on how XLA rearranges JAX's quotient."""
    centers, n, m = np.arange(count, dtype="float32") + 0.5, np.float32(size), np.float32(count)
    forms = centers * n / m, centers * n * (1 / m), centers * (n * (1 / m)), centers * (n / m)
    return bool(np.ptp(np.floor(forms), axis=0).any())


def _repeated(shape: Sizes, x: jax.Array) -> jax.Array:
    """XLA fuses a broadcast with what follows it. Its gradient is summed in f32."""
    interleaved = [size for n, m in zip(x.shape, shape) for size in (n, m // n)]
    repeated = lax.broadcast_in_dim(widened(x), interleaved, range(0, 2 * x.ndim, 2))
    return repeated.reshape(shape).astype(x.dtype)


def _resize(how: Resize, dtype: str, x: jax.Array) -> jax.Array:
    axes, shape = how.axes, how.shape
    before, after = x.shape[: axes.start], x.shape[axes.stop :]
    spatial, size = (each[axes.start : axes.stop] for each in (x.shape, shape))
    if after:
        planes = x.reshape(math.prod(before), *spatial, math.prod(after))
    else:
        planes = x.reshape(math.prod(before[:1]), math.prod(before[1:]), *spatial)
    problem = Interpolation(
        kind="forward",
        dtype=dtype,
        batch=len(planes),
        channels=planes.shape[-1 if after else 1],
        channels_last=bool(after),
        image=spatial,
        output=tuple(size),
        mode=how.mode,
        half_pixel=True,
        steps=tuple(n / m for n, m in zip(spatial, size)),
        antialias=how.antialias,
        position_type=jnp.result_type(float).name,
    )
    return jnp.moveaxis(dispatch(interpolate, problem, planes).reshape(shape), 0, how.first_axis)


def _why_it_stays(node: Node, how: Resize) -> str | None:
    (x,), y, axes, sizes = node.inputs, node.output, how.axes, how.changed.values()
    factor = max(max(each) / min(each) for each in sizes)
    reason = first_reason(
        {
            "it resizes over 3 axes, or along a sharded one": len(axes) > 3
            or is_sharded_beyond_batch([x.aval], [0 if axes.start else None]),
            TOO_SMALL: is_small(x) and is_small(y),
            "JAX rounds the positions on so long an axis": not how.is_exact,
        }
    )
    if reason or how.only_repeats:
        return reason
    return first_reason(
        {
            "XLA's rounding decides which input is nearest": how.mode == "nearest"
            and any(itertools.starmap(_picks_by_rounding, sizes)),
            "JAX is as fast with so few elements and so large a factor": (
                min(x.aval.size, y.aval.size) < FEWEST_ELEMENTS_A_FACTOR * factor
            ),
        }
    )


def replace(graph: Graph) -> Iterator[Fusion]:
    for node in filter(_is_resize, graph.named("jit")):
        (x,), y = node.inputs, node.output.aval
        if x.aval.shape == y.shape:
            continue
        if not (how := resize_in(node)):
            yield fusion(["resize"], node, x, _why_unreadable(node) or _UNKNOWN)
            continue
        function: Any = _repeated if how.only_repeats else _resize
        static = [y.shape] if how.only_repeats else [how, y.dtype.name]
        reason = _why_it_stays(node, how)
        if not (reason or graph.replace(node, function, static, x, is_cuda_only=True)):
            reason = OTHER_TYPE
        grows = all(n < m for n, m in how.changed.values())
        yield fusion([f"{how.mode} {'upsampling' if grows else 'resize'}"], node, x, reason)
