"""Shows tables and remarks, in a terminal or a notebook."""

import html
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

_WIDTH = 120


class Column(NamedTuple):
    title: str
    width: int | None = None  # In a terminal, longer text is wrapped.
    align: str = "left"


class Table(NamedTuple):
    columns: Sequence[Column]
    rows: Sequence[Sequence[Any]]

    def formatted(self, form: str) -> str:
        titles, widths, aligns = zip(*self.columns)
        return tabulate(
            [[str(cell) or "-" for cell in row] for row in self.rows],
            titles,
            form,
            disable_numparse=True,
            colalign=aligns,
            maxcolwidths=None if form == "html" else list(widths),
        )


class Displayed:
    def _parts(self) -> Iterator[Table | str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        def text(part: Table | str) -> str:
            if isinstance(part, Table):
                return part.formatted("simple")
            lines = part.splitlines()
            return "\n".join(
                textwrap.fill(line, _WIDTH, subsequent_indent="    ") for line in lines
            )

        return "\n\n".join(map(text, self._parts()))

    def _repr_html_(self) -> str:
        def markup(part: Table | str) -> str:
            if isinstance(part, Table):
                return part.formatted("html")
            return f"<p>{'<br>'.join(map(html.escape, part.splitlines()))}</p>"

        return "\n".join(map(markup, self._parts()))
