"""Looks at a whole program when the first of its problems needs tuning.

That lets the others' kernels compile in the background, and gives them one progress bar.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params
from tqdm import tqdm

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


class _ProgressBar(tqdm):
    monitor_interval = 0  # Its monitor is a thread, which cannot start while Python is exiting.


def _requests(jaxpr: Any, visited: set[int]) -> Iterator[Request]:
    for equation in jaxpr.eqns:
        if reader := readers.get(equation.primitive.name):
            yield from reader(equation)
        for inner in jaxprs_in_params(equation.params):
            if id(inner) not in visited:
                visited.add(id(inner))
                yield from _requests(inner, visited)


def _prepare(problem: Problem, options: Options, gpu: Gpu) -> bool:
    """Says whether it needs tuning. Compiles what is timed first, which may rule out the rest."""
    variants = find_variants(problem.one_slice(problem.slicing(1)), options)
    if not variants or is_known(problem, options, gpu, versions(variants)):
        return False
    first = variants[0]._replace(routes=variants[0].routes[:1])
    if not first.routes[0].is_general:
        compile_later([c.call(first.problem, options) for c in first.candidates(options, gpu)], gpu)
    return True


class _Program:
    def __init__(self, jaxpr: Any, devices: int) -> None:
        self._jaxpr, self._devices = jaxpr, devices
        self.bar: Any = None  # It closes when the program is dropped.

    def start(self, gpu: Gpu) -> None:
        requests = dict.fromkeys(_requests(self._jaxpr, set()) if self._jaxpr else ())
        timed = [request for request in requests if request[1].selection != "heuristic"]
        # On several devices, their shares are not yet known.
        total = sum(self._devices > 1 or _prepare(*request, gpu) for request in timed)
        layout = "tuning {n}/{total} |{bar:20}| {elapsed}<{remaining} {desc}"
        # Shown on a terminal only.
        self.bar = _ProgressBar(total=total or 1, leave=False, disable=None, bar_format=layout)


_given: contextvars.ContextVar[_Program | None] = contextvars.ContextVar("program", default=None)


def _being_lowered() -> _Program:
    devices = jax_internals.devices_being_lowered_for()
    return _Program(jax_internals.jaxpr_being_lowered(), len(devices))


@contextlib.contextmanager
def deciding_for(jaxpr: Any, devices: int) -> Iterator[None]:
    """Names the program, for choices that are made without lowering it."""
    token = _given.set(_Program(jaxpr, devices))
    try:
        yield
    finally:
        _given.reset(token)


@contextlib.contextmanager
def tuning(problem: Problem, gpu: Gpu) -> Iterator[None]:
    """Around the search for one of a program's choices."""
    program = _given.get() or jax_internals.once_a_lowering(_being_lowered)
    if program.bar is None:
        program.start(gpu)
    program.bar.total = max(program.bar.total, program.bar.n + 1)
    program.bar.set_description_str(str(problem))
    yield
    program.bar.update()
