"""Runs our CUDA kernels on the CPU, as plain C++."""

import ctypes
import functools
import mmap
import zlib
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
MARGIN, GUARD, ALIGNMENT = 1024, 2**24, 16  # Bytes.
LIBC = ctypes.CDLL(None)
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


def guarded(data, at_end):
    """A copy with NaN around it, at one end of its pages. Touching those beyond them crashes.

    Gives what lies before it, the copy, and what lies after it.
    """
    size = -(-(data.size + MARGIN) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD), "uint8")
    for guard in memory[:GUARD], memory[-GUARD:]:
        assert LIBC.mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(GUARD), 0) == 0
    usable, start = memory[GUARD:-GUARD], (size - data.size) // ALIGNMENT * ALIGNMENT * at_end
    usable[:] = 0xFF
    usable[start : start + data.size] = data
    return np.split(usable, [start, start + data.size])


def run_kernel(attributes, buffers):
    """`buffers` are the operands and the results. It may touch nothing beyond them."""
    description, source = extension.describe_launch(attributes), extension.kernel_source(attributes)
    given = [buffer.reshape(-1).view("uint8") for buffer in buffers]
    if description.workspace_bytes:
        given.append(np.full(description.workspace_bytes, 0xFF, "uint8"))
    at_end = zlib.crc32(source.encode()) % 4 > 0  # Reads before the start are rarer.
    copies = {data.ctypes.data: guarded(data, at_end) for data in given}
    addresses = [copies[data.ctypes.data][1].ctypes.data for data in given]
    is_large = sum(buffer.size for buffer in buffers) >= FEWEST_TO_OPTIMISE
    kernels = compiled(source, int(is_large))
    for stage in description.stages:
        words = [*addresses, *stage.scalars]
        launch(
            kernels, stage.function, words, stage.blocks, description.threads, stage.shared_bytes
        )
    for data in given:
        before, inside, after = copies[data.ctypes.data]
        assert np.concatenate([before, after]).min() == 0xFF, "it wrote outside a buffer"
        if not np.array_equal(data, inside):  # An operand may be read-only.
            data[:] = inside
