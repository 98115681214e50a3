"""Runs our CUDA kernels on the CPU, as plain C++."""

import ctypes
import functools
from pathlib import Path

import numpy as np

from jax_cudnn_ops import _extension as extension

from support import ROOT
from support.native import library

HERE = Path(__file__).parent
# Kernels that stride over their work get so few blocks that they have to.
STRIDING = {"direct", "repair_nans", "pooling", "separable_pooling", "softmax"}
STRIDING |= {"fill", "compare", "check", "poison", "row_norm", "grid_sample"}
STRIDING |= {"clear_sums", "measure_terms", "add_terms", "store_sums"}
STRIDING |= {f"interpolation_{n}" for n in range(3)}
MOST_STRIDING_BLOCKS = 3
MARGIN = 1024
FEWEST_TO_OPTIMISE = 10_000  # With fewer elements, compiling takes longer than running.


@functools.cache
def scheduler():
    source = "".join((HERE / name).read_text() for name in ("scheduler.cc", "hopper.cc"))
    return library(source, "-O2", "-U_FORTIFY_SOURCE", mode=ctypes.RTLD_GLOBAL)


def compiled(source, level=0):
    scheduler()
    return library(
        f'#include "cuda.h"\n{source}',
        f"-I{HERE}",
        f"-I{ROOT / 'csrc'}",
        f"-O{level}",
        "-nostdlib",  # Linking it would take longer than compiling.
        "-lgcc",
        "-fno-exceptions",
        "-fno-asynchronous-unwind-tables",
        "-fno-use-linker-plugin",
        "-fno-gnu-unique",  # Or the libraries in one process would share their constants.
        "-Wl,-Bsymbolic",
        "-fsanitize=alignment,bounds",
        "-fsanitize-undefined-trap-on-error",
    )


def launch(kernels, function, words, blocks, threads, shared_bytes):
    blocks = min(blocks, MOST_STRIDING_BLOCKS) if function in STRIDING else blocks
    arguments = (ctypes.c_long * len(words))(*words)
    scheduler().launch(
        getattr(kernels, function), arguments, len(words), blocks, threads, shared_bytes
    )


def run_kernel(attributes, buffers):
    """`buffers` are the operands and the results. Each gets NaN around it, which must stay."""
    description = extension.describe_launch(attributes)
    given = [buffer.reshape(-1).view("uint8") for buffer in buffers]
    if description.workspace_bytes:
        given.append(np.full(description.workspace_bytes, 0xFF, "uint8"))
    padded = {data.ctypes.data: np.pad(data, MARGIN, constant_values=0xFF) for data in given}
    addresses = [padded[data.ctypes.data].ctypes.data + MARGIN for data in given]
    is_large = sum(buffer.size for buffer in buffers) >= FEWEST_TO_OPTIMISE
    kernels = compiled(extension.kernel_source(attributes), int(is_large))
    for stage in description.stages:
        words = [*addresses, *stage.scalars]
        launch(
            kernels, stage.function, words, stage.blocks, description.threads, stage.shared_bytes
        )
    for data in given:
        before, inside, after = np.split(padded[data.ctypes.data], [MARGIN, -MARGIN])
        assert before.min() == after.min() == 0xFF, "it wrote outside a buffer"
        if not np.array_equal(data, inside):  # An operand may be read-only.
            data[:] = inside
