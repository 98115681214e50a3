"""The rows that `explain` gives, and how equal ones are merged."""

import dataclasses
import re
from collections.abc import Hashable, Iterable

from jax_cudnn_ops.core.problem import Problem


@dataclasses.dataclass(frozen=True)
class Row:
    op: str
    problem: Problem
    route: str  # A route's name, or "reference" for what XLA runs.
    reason: str
    time_us: float | None  # Of the custom call alone, as the tuner timed it.
    name: str = ""
    count: int = 1  # Of the step's calls that equal this one, each turn of a scan included.
    floor_us: float = 0  # What its bytes or its arithmetic take at the GPU's best rate.

    @property
    def key(self) -> Hashable:
        return self.problem, self.route, self.reason

    @property
    def runner(self) -> str:
        return "XLA" if self.route == "reference" else self.route

    @property
    def total_us(self) -> float:
        """Of all the equal calls. What was not timed counts as its floor."""
        return self.count * (self.floor_us if self.time_us is None else self.time_us)

    @property
    def layer(self) -> str:
        """The problem, without the details that seldom tell one layer from another."""
        brief = re.sub(r" (padding=\S+|channels_last|eps=\S+)", "", self.problem.description)
        return re.sub(r"\b(b?f)loat", r"\1", brief)


def merged(rows: Iterable[Row]) -> list[Row]:
    """The first of each set of equal rows, the costliest first."""
    first: dict[Hashable, Row] = {}
    for row in rows:
        first.setdefault(row.key, row)
    return sorted(first.values(), key=lambda row: -row.total_us)


def shortened(name: str, width: int) -> str:
    """The end of a name tells most."""
    name = " ".join(name.split())
    if len(name) <= width:
        return name
    end = name[2 - width :]
    return f"..{end[max(end.find('/'), 0) :]}"
