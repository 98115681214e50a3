"""Draws each contender's time over the floor, a workload to a line."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.layers.targets import Figures
from benchmarks.layers.workloads import load_workloads

_STYLES = {
    "lax": ("lax", "s", "#d55e00"),
    "torch": ("PyTorch", "^", "#777777"),
    "ours": ("jax_cudnn_ops", "o", "#0072b2"),
}


def draw(figures: Figures, path: Path) -> None:
    workloads = [w for w in load_workloads() if w.name in figures["ours"]]
    figure = Figure((8, 1.2 + 0.22 * len(workloads)), layout="constrained")
    axes = figure.subplots()
    for contender, (label, marker, colour) in _STYLES.items():
        if contender in figures:
            ratios = [figures[contender][w.name]["gpu_us"] / w.floor_us for w in workloads]
            axes.plot(ratios, [w.name for w in workloads], marker, color=colour, label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("GPU time of forward and gradients, over the floor (lower is faster)")
    axes.set_ylim(len(workloads), -1)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(_STYLES), frameon=False)
    figure.savefig(path)
