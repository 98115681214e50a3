"""Looks at the whole program for which a choice is being made.

When the first of its problems needs tuning, the code of them all is compiled in parallel, and they
get one progress bar.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import jaxprs_in_params
from tqdm import tqdm

from jax_cudnn_ops.core import jax_internals
from jax_cudnn_ops.core.custom_call import Call, handler_accepts
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.core.route import Origin
from jax_cudnn_ops.tuning import verification
from jax_cudnn_ops.tuning.cache import is_known
from jax_cudnn_ops.tuning.compiled_code import compile_engines, compile_later
from jax_cudnn_ops.tuning.variants import Variant, find_variants, versions, without_needless_passes

_USUAL_FLOORS = 2.2  # What the first candidates take, as a multiple of the floor.

Request = tuple[Problem, Options]
# By a primitive's name, what lowering one of its equations will ask of the tuner.
readers: dict[str, Callable[[Any], Iterable[Request]]] = {}


class _ProgressBar(tqdm):
    monitor_interval = 0  # Its monitor is a thread, which cannot start while Python is exiting.


def _equations(jaxpr: Any, visited: set[int]) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in readers:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            if id(inner) not in visited:
                visited.add(id(inner))
                yield from _equations(inner, visited)


def _calls(variant: Variant, options: Options, gpu: Gpu, origin: Origin) -> list[Call]:
    candidates = (each for each in variant.candidates(options, gpu) if each.origin is origin)
    return list(filter(handler_accepts, (c.call(variant.problem, options) for c in candidates)))


def _timed_early(variants: Sequence[Variant], gpu: Gpu) -> list[Variant]:
    """Those that are seldom ruled out, each with one route."""
    first, *later = (v._replace(routes=[route]) for v in variants for route in v.routes)
    hardware = gpu.hardware
    to_beat = first.overhead_us(hardware) + _USUAL_FLOORS * hardware.floor_us(first.problem)
    later = [each for each in later if not each.last_resorts]
    kernels = [each for each in later if not each.routes[0].is_general]
    if first.routes[0].is_general:  # A library may be far from the floor.
        return [first, *(v for v in kernels if not v.traffic or v.least_us(hardware) < to_beat)]
    ours = [each for each in kernels if each.least_us(hardware) < to_beat]
    # One of our kernels may rule out a library where that has a least time.
    library = [each for each in later if each.routes[0].is_general and not each.traffic][:1]
    return [first, *ours, *(v for v in library if not v.routes[0].least_us(v.problem, hardware))]


def _compile_ahead(requests: Iterable[Request], gpu: Gpu) -> int:
    """Says how many need tuning."""
    count, libraries, checked = 0, [], []
    for problem, options in requests:
        variants = find_variants(problem.one_slice(problem.slicing(1)), options)
        if not variants or is_known(problem, options, gpu, versions(variants)):
            continue
        count += 1
        for variant in _timed_early(without_needless_passes(variants), gpu):
            checked.append(variant.problem)
            verification.compile_kernels(variant.problem, gpu, options)
            if variant.routes[0].is_general:
                libraries.append((variant, options))
            else:
                compile_later(_calls(variant, options, gpu, Origin.OWN_KERNEL), gpu)
    # Tracing a reference holds Python's lock, so the kernels are queued first.
    for problem in checked:
        verification.compile_reference(problem, gpu)
    # Last, since asking a library for its candidates takes a while.
    engines = [_calls(*each, gpu, Origin.LIBRARY_JIT)[:1] for each in libraries]
    compile_engines([call for calls in engines for call in calls], gpu)
    return count


class _Program:
    def __init__(self, jaxpr: Any, devices: int) -> None:
        self._jaxpr, self._devices = jaxpr, devices
        self.bar: Any = None  # It closes when the program is dropped.

    @functools.cached_property
    def equations(self) -> Sequence[Any]:
        return list(_equations(self._jaxpr, set())) if self._jaxpr else []

    def start(self, gpu: Gpu) -> None:
        requests = dict.fromkeys(r for e in self.equations for r in readers[e.primitive.name](e))
        timed = [request for request in requests if request[1].selection != "heuristic"]
        # On several devices, their shares are not yet known.
        total = len(timed) if self._devices > 1 else _compile_ahead(timed, gpu)
        layout = "tuning {n}/{total} |{bar:20}| {elapsed}<{remaining} {desc}"
        # Shown on a terminal only.
        self.bar = _ProgressBar(total=total or 1, leave=False, disable=None, bar_format=layout)


_given: contextvars.ContextVar[_Program | None] = contextvars.ContextVar("program", default=None)


def _being_lowered() -> _Program:
    devices = jax_internals.devices_being_lowered_for()
    return _Program(jax_internals.jaxpr_being_lowered(), len(devices))


def _current() -> _Program:
    return _given.get() or jax_internals.once_a_lowering(_being_lowered)


def equations() -> Sequence[Any]:
    """Those of the program's equations that have a reader."""
    return _current().equations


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
    program = _current()
    if program.bar is None:
        program.start(gpu)
    program.bar.total = max(program.bar.total, program.bar.n + 1)
    program.bar.set_description_str(str(problem))
    yield
    program.bar.update()
