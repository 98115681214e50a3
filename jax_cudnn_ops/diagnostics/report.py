"""What `explain` returns, and how it is laid out."""

import collections
import os
from collections.abc import Iterator, Sequence

from jax_cudnn_ops.diagnostics import chart
from jax_cudnn_ops.diagnostics.rows import Row, merged, shortened
from jax_cudnn_ops.diagnostics.summary import counted, summary
from jax_cudnn_ops.diagnostics.tables import Column, Displayed, Table
from jax_cudnn_ops.fusion.fusions import Fusion

_NAME_WIDTH = 22
_NAME, _TIME = Column("name"), Column("us", 9, "right")
_COUNT = Column("count", 7, "right")
_CALLS = (_NAME, _COUNT, Column("op", 26), Column("problem", 36), Column("route", 16), _TIME)
_FUSIONS = (_NAME, _COUNT, Column("pattern", 44), Column("operand", 27), Column("outcome", 10))
_PREVIEW = (
    "There is no GPU here. This is what an H100 would take under install(), before tuning, which "
    "may take more."
)
_COULD_FUSE = (
    "Nothing is fused here. That takes `python -m jax_cudnn_ops run`, install() or optimize."
)


def _time(rows: Sequence[Row]) -> str:
    is_timed = all(row.time_us is not None for row in rows)
    return f"{'>' * (not is_timed)}{sum(row.total_us for row in rows):.1f}"


def _flops(rows: Sequence[Row]) -> int:
    return sum(row.count * row.problem.flops for row in rows if not row.problem.is_symbolic)


def _ours(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.route != "reference"]


def _totals(rows: Sequence[Row]) -> Iterator[str]:
    def calls(some: Sequence[Row]) -> str:
        return f"{counted(sum(row.count for row in some), 'call')}, {_time(some)} us"

    ours, left = _ours(rows), [row for row in rows if row.route == "reference"]
    if any(row.time_us is None for row in rows):
        yield "A time after > was not measured. It is the floor: the GPU's best rate would give it."
    if flops := _flops(rows):
        yield (
            f"Convolutions: {flops / 1e9:.4g} GFLOP, of which cost_analysis() misses "
            f"{_flops(ours) / 1e9:.4g} on a GPU."
        )
    yield f"Total: {calls(rows)}. Ours: {calls(ours)}. XLA's: {calls(left)}."


class Report(Displayed, tuple[Row, ...]):
    """One row for each call, in the order of the trace. Prints as a table."""

    # What was fused, and what nearly was.
    fusions: Sequence[Fusion] = ()
    # Off a GPU, the rows that one would give under `install()`, untimed.
    preview: Sequence[Row] | None = None
    could_fuse: bool = False

    @property
    def flops(self) -> int:
        """Of the convolutions that run as custom calls, which `cost_analysis()` cannot count."""
        return _flops(_ours(merged(self)))

    @property
    def merged(self) -> list[Row]:
        """The table's rows: one for each set of equal calls, the costliest first."""
        return merged(self.preview or self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draws where the time goes, in the format that the suffix names."""
        chart.draw(self.merged, os.path.expanduser(path))

    def _parts(self) -> Iterator[Table | str]:
        notes: dict[str, int] = {}

        def note(reason: str) -> str:
            return f"[{notes.setdefault(reason, len(notes) + 1)}]"

        def line(row: Row) -> tuple[object, ...]:
            name, route = shortened(row.name, _NAME_WIDTH), f"{row.runner} {note(row.reason)}"
            return name, row.count, row.op, row.layer, route, _time([row])

        rows = self.merged
        if rows or self.fusions:
            lines = [_PREVIEW] * bool(self.preview) + [*summary(rows, self.fusions)]
            yield "\n".join(lines + [_COULD_FUSE] * self.could_fuse)
        if rows:
            yield Table(_CALLS, list(map(line, rows)))
        else:
            yield "The step has no convolution, pool or call of jax_cudnn_ops."
        equal = collections.defaultdict(list)
        for fusion in self.fusions:
            name = shortened(fusion.name, _NAME_WIDTH)
            equal[fusion.pattern, fusion.operand, fusion.reason].append(name)
        found = [
            (names[0], len(names), *what, f"left {note(why)}" if why else "fused")
            for (*what, why), names in equal.items()
        ]
        if found:
            yield Table(_FUSIONS, found)
        if notes:
            yield "\n".join(f"[{number}] {reason}" for reason, number in notes.items())
        yield "\n".join(_totals(rows))
