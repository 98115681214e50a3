"""Checks our results, then times us, lax and PyTorch. docs/performance.md has the method."""

import argparse
import fnmatch
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.layers.chart import draw
from benchmarks.layers.targets import PEERS, Figures, targets
from benchmarks.layers.workloads import Workload, every_workload
from benchmarks.processes import measured_by

KEPT = "kept_bytes_an_output"


def measure(contender: str, workloads: Sequence[Workload], scratch: Path) -> dict[str, Any]:
    """Runs a contender in a new process. Only "warm" finds anything cached: what "ours" left."""
    caches = scratch / ("ours" if contender == "warm" else contender)
    return measured_by(
        "benchmarks.layers.measure", [contender, *(w.name for w in workloads)], caches
    )


def table(workloads: Sequence[Workload], figures: Figures) -> str:
    columns = {
        "ours": ("ours", "gpu_us"),
        "lax": ("lax", "gpu_us"),
        "PyTorch": ("torch", "gpu_us"),
        "in our layout": ("torch", "same_layout_gpu_us"),
        "first call": ("ours", "first_call_s"),
        "warm": ("warm", "first_call_s"),
        "lax's first call": ("lax", "first_call_s"),
        "workspace": ("ours", "workspace_mib"),
        "scratch": ("ours", "scratch_mib"),
    }
    columns = {title: source for title, source in columns.items() if source[0] in figures}
    rows = [
        [
            w.name,
            w.floor_us,
            *(figures[who].get(w.name, {}).get(figure) for who, figure in columns.values()),
        ]
        for w in workloads
    ]
    formats = [
        "",
        ".0f",
        *(".2f" if figure == "first_call_s" else ".0f" for _, figure in columns.values()),
    ]
    return tabulate(rows, ["workload", "floor", *columns], "pipe", floatfmt=formats, missingval="-")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="workload names or families, with wildcards"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="none, to time only ours"
    )
    parser.add_argument("--json", type=Path, help="where to save every figure and the routes taken")
    parser.add_argument("--chart", type=Path, help="where to save a chart of the times")
    arguments = parser.parse_args()

    def matching(pattern: str) -> list[Workload]:
        found = [w for w in every_workload() if fnmatch.filter((w.name, w.family), pattern.lower())]
        return found or parser.error(f"no workload or family matches {pattern!r}")

    chosen = [workload for pattern in arguments.patterns for workload in matching(pattern)]
    workloads = [workload for workload in every_workload() if workload in chosen]
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        for contender in ("ours", "warm", *arguments.peers):
            # Scaling compares us with ourselves.
            own = [w for w in workloads if contender == "ours" or w.family != "scaling"]
            figures[contender] = measure(contender, own or workloads[:1], Path(scratch))
            if arguments.json:
                arguments.json.write_text(json.dumps(figures, indent=1))
    if arguments.chart:
        draw(figures, arguments.chart)
    print("Microseconds of GPU time a step; first calls in seconds; memory in MiB.\n")
    print(table(workloads, figures), targets(figures), sep="\n\n")
    start_ups = (
        f"{who} {rows['start_up']['first_call_s']:.2f} s"
        for who, rows in figures.items()
        if who != "torch"
    )
    print("\nOnce a process, on a tiny layer:", ", ".join(start_ups))
    if kept := [row[KEPT] for row in figures["ours"].values() if KEPT in row]:
        print(f"Bytes an output that max pooling keeps for its gradient, at most: {max(kept):g}")
    print(
        "Problems tuned with a warm cache:", max(row["tuned"] for row in figures["warm"].values())
    )


if __name__ == "__main__":
    main()
