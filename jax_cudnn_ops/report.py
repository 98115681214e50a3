"""`explain`: which route each call in a function takes, and why."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from tabulate import tabulate

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.tuning.selection import choose, effective_options, slicing_for


@dataclasses.dataclass(frozen=True)
class Row:
    op: str
    problem: Problem
    route: str  # "cudnn", "kernel" or "reference"
    reason: str
    time_us: float | None  # Of the custom call alone, as the tuner timed it.


class Report(tuple[Row, ...]):
    """One row for each call, in the order of the trace. Prints as a table."""

    def __repr__(self) -> str:
        table = [(r.op, r.problem.description, r.route, r.time_us, r.reason) for r in self]
        headers = ("op", "problem", "route", "time (us)", "reason")
        return tabulate(table, headers, floatfmt=".1f", missingval="-")


def _calls(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if isinstance(equation.params.get("problem"), Problem):
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _calls(inner)


def _row(problem: Problem, options: Options, devices: int, platform: str) -> Row:
    if platform != "gpu":
        return Row(problem.op, problem, "reference", f"it runs on {platform}, not CUDA", None)
    choice = choose(problem, effective_options(problem, options), slicing_for(problem, devices))
    return Row(problem.op, problem, choice.route, choice.summary, choice.time_us)


def _devices_of(arguments: Sequence[Any]) -> set[Any]:
    """Where jit would run: with the arguments that are committed, or else on the default device."""
    placed = [a for a in arguments if isinstance(a, jax.Array) and getattr(a, "committed", False)]
    return {device for array in placed for device in array.sharding.device_set} or (
        jax.numpy.zeros(()).sharding.device_set
    )


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Traces `fn` on these arguments, and reports each call of this package in it.

    `fn` is not run, but on a GPU its problems are tuned as they would be under `jax.jit`.
    """
    devices = _devices_of(jax.tree.leaves((args, kwargs)))
    platform = next(iter(devices)).platform
    rows = []
    for equation in _calls(jax.make_jaxpr(fn)(*args, **kwargs).jaxpr):
        mesh = equation.outvars[0].aval.sharding.mesh
        shares = math.prod(
            size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes
        )
        count = len(devices) if mesh.empty else shares
        rows.append(_row(equation.params["problem"], equation.params["options"], count, platform))
    return Report(rows)
