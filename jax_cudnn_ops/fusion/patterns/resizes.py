"""`jax.image.resize`. JAX's is a dense matrix product for each axis, or its gradient a scatter."""

import functools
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


class Method(NamedTuple):
    mode: str
    antialias: bool = False


@functools.lru_cache(1024)
def _text(aval: Any, shape: Sizes, name: str, antialias: bool, precision: Any, mapped: int) -> str:
    """Of JAX's own trace, where `vmap` has added so many axes in front."""
    method = jax.image.ResizeMethod[name]

    def resize(x: jax.Array) -> jax.Array:
        return jax.image.resize(x, shape[mapped:], method, antialias, precision)

    (equation,) = jax.make_jaxpr(jax.vmap(resize) if mapped else resize)(aval).jaxpr.eqns
    return str(without_dead_code(equation.params["jaxpr"]))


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


def method_of(node: Node) -> Method | None:
    """Of a call to jit. It is one of JAX's if tracing that method gives the same equations."""
    if not _is_resize(node) or _why_unreadable(node):
        return None
    x, shape, jaxpr = node.inputs[0].aval, node.output.aval.shape, node.params["jaxpr"]
    if x.shape == shape:
        return None
    precisions = [e.params["precision"] for e in opened(jaxpr).eqns if "precision" in e.params]
    names = [name for name in _MODES if name in jax.image.ResizeMethod.__members__]
    ways = itertools.product(names, (True, False)) if precisions else [("NEAREST", False)]
    text, precision = str(without_dead_code(jaxpr)), next(iter(precisions), None)
    for (name, antialias), mapped in itertools.product(ways, range(1 + (x.shape[0] == shape[0]))):
        if _text(x, shape, name, antialias, precision, mapped) == text:
            shrinks = any(m < n for n, m in zip(x.shape, shape))
            return Method(_MODES.get(name, "nearest"), antialias and shrinks and name != "AREA")
    return None


def _changed(node: Node) -> dict[int, tuple[int, int]]:
    """By axis, the sizes before and after."""
    sizes = enumerate(zip(node.inputs[0].aval.shape, node.output.aval.shape))
    return {axis: (n, m) for axis, (n, m) in sizes if n != m}


def _is_exact(node: Node) -> bool:
    return all(max(sizes) <= _LONGEST_EXACT_AXIS for sizes in _changed(node).values())


def only_repeats(node: Node) -> bool:
    """Whether a call to jit is a nearest resize by whole factors."""
    if not _is_resize(node) or method_of(node) != Method("nearest"):
        return False
    return _is_exact(node) and not any(m % n for n, m in _changed(node).values())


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


def _resize(method: Method, axes: range, shape: Sizes, dtype: str, x: jax.Array) -> jax.Array:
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
        mode=method.mode,
        half_pixel=True,
        steps=tuple(n / m for n, m in zip(spatial, size)),
        antialias=method.antialias,
        position_type=jnp.result_type(float).name,
    )
    resized: jax.Array = dispatch(interpolate, problem, planes)
    return resized.reshape(shape)


def _why_it_stays(node: Node, method: Method, axes: range) -> str | None:
    (x,), y, sizes = node.inputs, node.output, _changed(node).values()
    factor = max(max(each) / min(each) for each in sizes)
    reason = first_reason(
        {
            "it resizes over 3 axes, or along a sharded one": len(axes) > 3
            or is_sharded_beyond_batch([x.aval], [0 if axes.start else None]),
            TOO_SMALL: is_small(x) and is_small(y),
            "JAX rounds the positions on so long an axis": not _is_exact(node),
        }
    )
    if reason or only_repeats(node):
        return reason
    return first_reason(
        {
            "XLA's rounding decides which input is nearest": method.mode == "nearest"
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
        if not (method := method_of(node)):
            yield fusion(["resize"], node, x, _why_unreadable(node) or _UNKNOWN)
            continue
        changed = _changed(node)
        axes = range(min(changed), max(changed) + 1)
        function: Any = _repeated if only_repeats(node) else _resize
        static = [y.shape] if function is _repeated else [method, axes, y.shape, y.dtype.name]
        reason = _why_it_stays(node, method, axes)
        if not (reason or graph.replace(node, function, static, x, is_cuda_only=True)):
            reason = OTHER_TYPE
        grows = all(n < m for n, m in changed.values())
        yield fusion([f"{method.mode} {'upsampling' if grows else 'resize'}"], node, x, reason)
