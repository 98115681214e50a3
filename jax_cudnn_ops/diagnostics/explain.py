"""`explain`: which route each call in a function takes, and why."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params
from tabulate import tabulate

from jax_cudnn_ops.adoption.adopted import adopted_p, unwrapped
from jax_cudnn_ops.adoption.equations import replacement_for
from jax_cudnn_ops.adoption.fusions import Fusion, listening
from jax_cudnn_ops.adoption.install import decisions_for, decisions_if_installed
from jax_cudnn_ops.core.options import current_options, in_force
from jax_cudnn_ops.core.placement import Placement
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.core.propagation import Propagated, propagated
from jax_cudnn_ops.core.sharding import mesh_of
from jax_cudnn_ops.primitive import Decision, decide
from jax_cudnn_ops.tuning.choice import Choice


@dataclasses.dataclass(frozen=True)
class Row:
    op: str
    problem: Problem
    route: str  # A route's name, or "reference" for what XLA runs.
    reason: str
    time_us: float | None  # Of the custom call alone, as the tuner timed it.


class Report(tuple[Row, ...]):
    """One row for each call, in the order of the trace. Prints as a table."""

    # What `optimize` fused, and what it nearly did.
    fusions: Sequence[Fusion] = ()

    def __repr__(self) -> str:
        table = [(r.op, r.problem.description, r.route, r.time_us, r.reason) for r in self]
        headers = ("op", "problem", "route", "time (us)", "reason")
        calls = tabulate(table, headers, floatfmt=".1f", missingval="-")
        if not self.fusions:
            return calls
        found = [(f.pattern, f.name, f.operand, f.reason or "fused") for f in self.fusions]
        return f"{calls}\n\n{tabulate(found, ('pattern', 'name', 'operand', 'outcome'))}"


def _equations(jaxpr: Any, platform: str) -> Iterator[tuple[Any, str]]:
    """Each equation, beside the platform that runs it."""
    for equation in jaxpr.eqns:
        # `compute_on` is a parameter from JAX 0.11, and part of the context before.
        place = equation.params.get("compute_type") or getattr(equation.ctx, "compute_type", None)
        own = "cpu" if place == "device_host" else platform
        yield equation, own
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, own)


def _together(decisions: Sequence[Decision]) -> Choice:
    """The last call's choice, with the time of them all."""
    times = [decision.choice.time_us for decision in decisions]
    total = None if None in times else sum(filter(None, times))
    return dataclasses.replace(decisions[-1].choice, time_us=total)


def _row(equation: Any, platform: str, program: Placement) -> Row | None:
    primitive, params = unwrapped(equation)
    operands, results = ([v.aval for v in side] for side in (equation.invars, equation.outvars))
    replacement = replacement_for(primitive, operands, results, params)
    problem = replacement.problem if replacement else params.get("problem")
    if not isinstance(problem, Problem):
        return None
    with equation.ctx.manager:
        mesh = mesh_of([*operands, *results])
    shards = math.prod(n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
    placement = program._replace(shards=program.shards if mesh.empty else shards, mesh=mesh)
    if platform != "gpu":
        choice = Choice("reference", f"it runs on {platform}, not CUDA")
    elif replacement is None:
        choice = decide(problem, params["options"], placement).choice
    else:
        is_adopted = equation.primitive is adopted_p
        with in_force(equation.params["options"] if is_adopted else current_options()):
            decided = (decisions_for if is_adopted else decisions_if_installed)(
                replacement, placement
            )
        choice = decided if isinstance(decided, Choice) else _together(decided)
    return Row(problem.op, problem, choice.route, choice.summary, choice.time_us)


def _devices_of(arguments: Sequence[Any]) -> set[Any]:
    """Where jit would run: with the arguments that are committed, or else on the default device."""
    arrays = (
        a for a in arguments if isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer)
    )
    with jax.transfer_guard("allow"), jax.ensure_compile_time_eval():
        placed = [array for array in arrays if array.committed] or [jax.numpy.zeros(())]
    return {device for array in placed for device in array.sharding.device_set}


def _platform_of(devices: set[Any]) -> str:
    return next(iter(devices)).platform


def _device_count(equations: Sequence[Any], devices: set[Any]) -> int:
    """Also where only a jit's shardings, or a constraint, say that there are several."""
    names = ("in_shardings", "out_shardings", "sharding")
    given = jax.tree.leaves([e.params.get(name) for e in equations for name in names])
    counts = (each.num_devices for each in given if isinstance(each, jax.sharding.Sharding))
    return max([len(devices), *counts])


def _lowering_platform(devices: set[Any]) -> str:
    platform = next(iter(devices)).platform
    return "cuda" if platform == "gpu" else platform


def _shardings(traced: Any, arguments: Sequence[Any], devices: set[Any]) -> Propagated | None:
    program = jax.jit(jaxpr_as_fun(traced)).trace(*arguments)
    platforms = (_lowering_platform(devices),)
    return propagated(lambda: program.lower(lowering_platforms=platforms).compiler_ir())


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Traces `fn` on these arguments, and reports each convolution, pool and `nn` call in it.

    `fn` is not run, but on a GPU its problems are tuned as they would be under `jax.jit`.
    """
    arguments = jax.tree.leaves((args, kwargs))
    devices = _devices_of(arguments)
    with listening() as fusions:
        traced = jax.make_jaxpr(fn)(*args, **kwargs)
    equations = list(_equations(traced.jaxpr, _platform_of(devices)))
    in_order = sorted(devices, key=lambda device: device.id)
    program = Placement(
        _device_count([equation for equation, _ in equations], devices),
        in_order,
        shardings=functools.cache(lambda: _shardings(traced, arguments, devices)),
    )
    report = Report(filter(None, (_row(*found, program) for found in equations)))
    report.fusions = fusions
    return report
