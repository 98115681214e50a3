"""Compiles a whole program's kernels in the background, while its problems are tuned in turn."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params

from jax_cudnn_ops.core import jax_internals
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.tuning.cache import is_known
from jax_cudnn_ops.tuning.compiled_code import compile_later
from jax_cudnn_ops.tuning.variants import find_variants, versions

Request = tuple[Problem, Options]
# By a primitive's name, what lowering one of its equations will ask of the tuner.
readers: dict[str, Callable[[Any], Iterable[Request]]] = {}
_seen: weakref.WeakSet[Any] = weakref.WeakSet()


def _requests(jaxpr: Any, visited: set[int]) -> Iterator[Request]:
    for equation in jaxpr.eqns:
        if reader := readers.get(equation.primitive.name):
            yield from reader(equation)
        for inner in jaxprs_in_params(equation.params):
            if id(inner) not in visited:
                visited.add(id(inner))
                yield from _requests(inner, visited)


def _compile_for(problem: Problem, options: Options, gpu: Gpu) -> None:
    """Only the candidates that are timed first, because those may rule the others out."""
    variants = find_variants(problem.one_slice(problem.slicing(1)), options)
    if not variants or is_known(problem, options, gpu, versions(variants)):
        return
    first = variants[0]._replace(routes=variants[0].routes[:1])
    if not first.routes[0].is_general:
        compile_later([c.call(first.problem, options) for c in first.candidates(options, gpu)], gpu)


def look_ahead(gpu: Gpu) -> None:
    """Once for the program being lowered. On several devices, their shares are not yet known."""
    jaxpr = jax_internals.jaxpr_being_lowered()
    if jaxpr is None or jaxpr in _seen or len(jax_internals.devices_being_lowered_for()) > 1:
        return
    _seen.add(jaxpr)
    for problem, options in dict.fromkeys(_requests(jaxpr, set())):
        if options.selection != "heuristic":
            _compile_for(problem, options, gpu)
