"""Checks our results, then times us, lax and PyTorch. docs/performance.md has the method."""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from tabulate import tabulate
from workloads import Workload, load_workloads

# contender -> workload -> figure
Figures = dict[str, dict[str, dict[str, Any]]]
KEPT = "kept_bytes_an_output"
PEERS = ("lax", "torch")


def measure(contender: str, workloads: Sequence[Workload], scratch: Path) -> dict[str, Any]:
    """Runs a contender in a new process. Only "warm" finds anything cached: what "ours" left."""
    caches = scratch / ("ours" if contender == "warm" else contender)
    environment = os.environ | {
        "JAX_CUDNN_OPS_CACHE_DIR": str(caches / "choices"),
        "CUDA_CACHE_PATH": str(caches / "cuda"),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5",  # PyTorch needs the rest.
    }
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), contender]
    command += [workload.name for workload in workloads]
    output = scratch / f"{contender}.json"
    if subprocess.run([*command, "--output", output], env=environment).returncode:
        sys.exit(f"measuring {contender} failed")
    return json.loads(output.read_text())


def table(workloads: Sequence[Workload], figures: Figures) -> str:
    columns = {
        "ours": ("ours", "gpu_us"),
        "lax": ("lax", "gpu_us"),
        "PyTorch": ("torch", "gpu_us"),
        "first call": ("ours", "first_call_s"),
        "warm": ("warm", "first_call_s"),
        "lax's first call": ("lax", "first_call_s"),
        "workspace": ("ours", "workspace_mib"),
        "scratch": ("ours", "scratch_mib"),
    }
    columns = {title: source for title, source in columns.items() if source[0] in figures}
    rows = [
        [w.name, w.floor_us, *(figures[who][w.name][figure] for who, figure in columns.values())]
        for w in workloads
    ]
    formats = [
        "",
        ".0f",
        *(".2f" if figure == "first_call_s" else ".0f" for _, figure in columns.values()),
    ]
    return tabulate(rows, ["workload", "floor", *columns], "pipe", floatfmt=formats)


def targets(figures: Figures) -> str:
    """Each target whose workloads and peers were all measured, by GPU time and by wall clock."""
    workloads = load_workloads()
    convolutions = [w.name for w in workloads if w.is_convolution]
    pools = [w.name for w in workloads if w.family == "pool"]
    speed_targets: list[tuple[str, Sequence[str], Sequence[str], Any, float]] = [
        ("convolutions over lax, geometric mean", convolutions, ["lax"], geometric_mean, 2.0),
        (
            "convolutions over PyTorch, geometric mean",
            convolutions,
            ["torch"],
            geometric_mean,
            0.93,
        ),
        (
            "resnet_* convolutions over lax, worst",
            fnmatch.filter(convolutions, "resnet_*"),
            ["lax"],
            min,
            1 / 1.08,
        ),
        ("pooling over the faster peer, geometric mean", pools, PEERS, geometric_mean, 2.8),
        ("pooling over the faster peer, worst", pools, PEERS, min, 1.0),
        ("alexnet_lrn over lax", ["alexnet_lrn"], ["lax"], min, 2.0),
        ("segmentation_softmax over lax", ["segmentation_softmax"], ["lax"], min, 1.0),
        ("fused_3x3_56 over lax", ["fused_3x3_56"], ["lax"], min, 1 / 1.05),
    ]
    ours, rows = figures["ours"], []
    for title, names, peers, summarise, least in speed_targets:
        if names and set(names) <= set(ours) and set(peers) <= set(figures):
            gpu, wall = (
                summarise(
                    [min(figures[p][n][clock] for p in peers) / ours[n][clock] for n in names]
                )
                for clock in ("gpu_us", "wall_us")
            )
            rows.append(
                (title, f"{gpu:.2f}x", f"{wall:.2f}x", f"at least {least:.2f}x", gpu >= least)
            )

    def first_calls(contender: str) -> list[float]:
        return [figures[contender][name]["first_call_s"] for name in convolutions]

    if set(convolutions) <= set(ours):
        limits = [("first call, worst", max(first_calls("ours")), 5.0)]
        limits.append(("first call with a warm cache, worst", max(first_calls("warm")), 0.5))
        if "lax" in figures:
            limits.append(
                (
                    "first calls in total (half of lax's)",
                    sum(first_calls("ours")),
                    sum(first_calls("lax")) / 2,
                )
            )
        rows += [
            (title, "", f"{s:.2f} s", f"at most {most:.2f} s", s <= most)
            for title, s, most in limits
        ]
    verdicts = [(*row, "met" if met else "MISSED") for *row, met in rows]
    return tabulate(verdicts, ["", "GPU time", "wall clock", "target", ""], "pipe")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="workload names or families, with wildcards"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="none, to time only ours"
    )
    parser.add_argument("--json", type=Path, help="where to save every figure and the routes taken")
    arguments = parser.parse_args()

    def matching(pattern: str) -> list[Workload]:
        found = [w for w in load_workloads() if fnmatch.filter((w.name, w.family), pattern.lower())]
        return found or parser.error(f"no workload or family in workloads.json matches {pattern!r}")

    chosen = [workload for pattern in arguments.patterns for workload in matching(pattern)]
    workloads = [workload for workload in load_workloads() if workload in chosen]
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        for contender in ("ours", "warm", *arguments.peers):
            figures[contender] = measure(contender, workloads, Path(scratch))
            if arguments.json:
                arguments.json.write_text(json.dumps(figures, indent=1))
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
