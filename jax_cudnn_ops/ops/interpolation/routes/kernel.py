"""The route to csrc/kernels/interpolation/, and the rewrite that gives it its tables."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.kernels import in_rounds, index_type
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import FLOATS, lift
from jax_cudnn_ops.core.rewrite import Priority, Rewritten
from jax_cudnn_ops.core.route import Arrays, Route, first_reason
from jax_cudnn_ops.ops.interpolation.problem import Interpolation

_MOST_WEIGHTS = 2**27
# Up to so many taps in all, one pass over every axis is expected to win, and is worth timing.
_FEW_TAPS, _MOST_TAPS_TIMED = 4, 16


def with_table_operands(problem: Interpolation, operands: Arrays) -> Arrays:
    return [operands[0], *map(jnp.asarray, problem.constant_operands().values())]


def with_tables(problem: Interpolation) -> Rewritten:
    tabulated = replace(problem, taps=tuple(table.weights.shape[1] for table in problem.tables))

    def around(run: Callable[..., Arrays], x: jax.Array) -> Arrays:
        return run(*with_table_operands(tabulated, [x]))

    return Rewritten(tabulated, Priority.NORMAL, 0, around)


def _refusal(problem: Interpolation, options: Options) -> str | None:
    return first_reason(
        {
            f"no interpolation kernel for {problem.dtype}": problem.dtype not in FLOATS,
            "the interpolation kernel takes axes under 2^28": max(sum(problem.extents, ()))
            >= 2**28,
            "the interpolation kernel needs its tables, of up to 2^27 weights": problem.taps is None
            or problem.operands[2].size > _MOST_WEIGHTS,
        }
    )


def _inner(problem: Interpolation) -> int:
    return problem.channels if problem.channels_last else 1


def _describe(problem: Interpolation, options: Options, settings: Attributes) -> Call:
    assert problem.taps
    attributes: Attributes = {
        "kernel": "interpolation",
        "ELEMENT": problem.dtype,
        "INDEX": index_type(problem),
        "IMAGE": lift(problem.extents[0], 3, 1),
        "OUTPUT": lift(problem.extents[1], 3, 1),
        "TAPS": list(problem.taps),
        "INNER": _inner(problem),
    }
    return Call("kernel", attributes)


def _orders(problem: Interpolation) -> Iterator[list[int]]:
    """For each axis its pass, with the most promising way first."""
    assert problem.taps
    sources, results = (lift(sizes, 3, 1) for sizes in problem.extents)
    resampled = [
        n for n, axis in enumerate(problem.axes, 3 - len(problem.axes)) if not axis.is_copied
    ]
    # Axes shrink first and grow last. An outer one moves vectors, so it gets the larger tensor.
    resampled.sort(key=lambda n: (True, -n) if results[n] > sources[n] else (False, n))
    together = [0 if n in (resampled or [2]) else -1 for n in range(3)]
    apart = [resampled.index(n) if n in resampled else -1 for n in range(3)]
    if len(resampled) < 2:
        yield together
    elif math.prod(problem.taps) <= _FEW_TAPS and _inner(problem) > 1:
        yield from (together, apart)
    else:
        yield apart
        yield from [together] * (math.prod(problem.taps) <= _MOST_TAPS_TIMED)


def _propose(problem: Interpolation, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    outer = problem.batch * problem.channels // _inner(problem)

    grows = problem.results[0].size > problem.operands[0].size

    def offered(passes: list[int]) -> Iterator[Attributes]:
        for values in (8, 4) if grows and outer > 1 else (4, 8):
            settings: Attributes = {"PASSES": passes, "VALUES": values}
            if rounds := in_rounds(ROUTE.call(problem, options, settings), outer, options):
                yield {**settings, **rounds}

    candidates = [each for passes in _orders(problem) for each in offered(passes)]
    return candidates or [*offered([0, 0, 0])]  # That needs no workspace.


ROUTE = Route("kernel", _refusal, _describe, _propose, naming=("PASSES", "VALUES"), version=2)
