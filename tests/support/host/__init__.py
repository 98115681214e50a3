"""Runs our custom calls on the CPU: kernels as plain C++, and NumPy in cuDNN's place."""

import atexit
import contextlib
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
import threading
import traceback
import uuid
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jax_cudnn_ops import ffi, override
from jax_cudnn_ops.gpu import local_gpu
from jax_cudnn_ops.primitives import core
from jax_cudnn_ops.tuning import selection

HERE = Path(__file__).parent
BUILT = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, BUILT)
MOST_BLOCKS = 3  # For kernels that stride over their work, so that they have to.
# The prelude's assembly that has no alternative in C++.
F16_INSTRUCTIONS = {
    "cvt.rn.f16.f32": "bits = __builtin_bit_cast(uint16, _Float16(value));",
    "cvt.f32.f16": "value = __builtin_bit_cast(_Float16, bits);",
    "mov.b32": "halves[0].bits = word, halves[1].bits = word >> 16;",
}

slices_run = []  # The description of each slice that the handler has run.
_calls = {}
_lock = threading.Lock()


@functools.cache
def library(source, *flags):
    path = BUILT / f"{uuid.uuid4().hex}.so"
    command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", *flags, "-xc++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(str(path))


def library_of_file(name):
    return library((HERE / name).read_text(), f"-I{jax.ffi.include_dir()}")


def set_pointer(owner, name, function):
    ctypes.c_void_p.in_dll(owner, name).value = ctypes.cast(function, ctypes.c_void_p).value


def can_run(call):
    attributes = call.attributes
    if call.family != "convolution":
        return call.family == "kernel"
    has_epilogue = attributes["bias"] or attributes["residual"] or "activation" in attributes
    return not has_epilogue and attributes["dtype"] != "int8"


def run_kernel(attributes, buffers):
    """`buffers` are the operands, the results and the workspace."""
    source = ffi.extension.kernel_source(attributes)
    for instruction, statement in F16_INSTRUCTIONS.items():
        source, count = re.subn(rf'asm\("{re.escape(instruction)} .*?\);', statement, source)
        assert count == 1
    kernels = library(
        (HERE / "host_kernel.h").read_text() + source,
        "-fno-gnu-unique",  # Or the libraries in one process would share their constants.
        "-fsanitize=alignment,bounds",
        "-fsanitize-undefined-trap-on-error",
    )
    addresses = [b.ctypes.data for b in (buffers if attributes.get("workspace") else buffers[:-1])]
    words = (ctypes.c_long * 6)(*addresses, *attributes.get("scalars", ()))
    barriers = "__syncthreads" in source
    for suffix, threads in (("", "threads"), ("_finish", "finish_threads")):
        if threads in attributes:
            blocks = -(-attributes[threads] // 128)
            function = getattr(kernels, attributes["kernel"] + suffix)
            kernels.launch(
                function, words, blocks if barriers else min(blocks, MOST_BLOCKS), barriers
            )


def _run_convolution(attributes, buffers):
    kind, last = attributes["kind"], attributes["channels_last"]
    assert len(buffers) == 4, "the host has no epilogue"
    names = {
        "forward": ("image", "filter", "output"),
        "input_gradient": ("output", "filter", "image"),
        "kernel_gradient": ("image", "output", "filter"),
    }[kind]
    views = {}
    for name, buffer in zip(names, buffers):
        shape, flat = attributes[name], buffer.view(jnp.dtype(attributes["dtype"]))
        stored = np.moveaxis(flat.reshape(shape[0], *shape[2:], shape[1]), -1, 1)
        views[name] = stored if last else flat.reshape(shape)
    groups = attributes["image"][1] // attributes["filter"][1]
    wide = {
        name: np.zeros(view.shape) if name == names[2] else view.astype("float64")
        for name, view in views.items()
    }
    x, y = (
        wide[n].reshape(len(wide[n]), groups, -1, *wide[n].shape[2:]) for n in ("image", "output")
    )
    w = wide["filter"].reshape(groups, -1, *wide["filter"].shape[1:])
    geometry = [attributes[name] for name in ("stride", "dilation", "low")]
    for tap in np.ndindex(w.shape[3:]):
        reads = [
            np.arange(n) * s + k * d - low for n, k, s, d, low in zip(y.shape[3:], tap, *geometry)
        ]
        live = [np.flatnonzero((at >= 0) & (at < n)) for at, n in zip(reads, x.shape[3:])]
        of_x = (..., *np.ix_(*(at[kept] for at, kept in zip(reads, live))))
        of_y, of_w = (..., *np.ix_(*live)), (..., *tap)
        axes = "dhw"[: len(tap)]
        if kind == "forward":
            y[of_y] += np.einsum(f"ngc{axes},gfc->ngf{axes}", x[of_x], w[of_w])
        elif kind == "input_gradient":
            x[of_x] += np.einsum(f"ngf{axes},gfc->ngc{axes}", y[of_y], w[of_w])
        else:
            w[of_w] = np.einsum(f"ngc{axes},ngf{axes}->gfc", x[of_x], y[of_y])
    views[names[2]][...] = {"image": x, "filter": w, "output": y}[names[2]].reshape(
        views[names[2]].shape
    )


def _run_on_gpu(call, buffers, operands):
    gpu = local_gpu()
    copies = jax.block_until_ready(jax.device_put(buffers, gpu.device))
    *addresses, workspace = (copy.unsafe_buffer_pointer() for copy in copies)
    ffi.extension.plan(gpu.ordinal, *call).time(addresses, workspace, 1, 1)
    for buffer, copy in zip(buffers[operands:], copies[operands:]):
        buffer[:] = np.asarray(copy)


@ctypes.CFUNCTYPE(
    ctypes.c_bool,
    ctypes.c_char_p,
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.POINTER(ctypes.c_size_t),
    ctypes.c_size_t,
)
def _run_slice(key, pointers, sizes, count):
    try:
        call, problem, on_gpu = _calls[key.decode()]
        assert sizes[: count - 1] == list(call.attributes["slice_bytes"])
        buffers = [
            np.ctypeslib.as_array((ctypes.c_uint8 * sizes[i]).from_address(pointers[i]))
            for i in range(count)
        ]
        operands = len(problem.operands)
        in_place = pointers[operands] == pointers[operands - 1]
        for result in buffers[operands + in_place :]:
            result[:] = 0xFF  # A NaN in every float type.
        with _lock, np.errstate(invalid="ignore"):
            if on_gpu:
                _run_on_gpu(call, buffers, operands)
            else:
                run = run_kernel if call.family == "kernel" else _run_convolution
                run(call.attributes, buffers)
            slices_run.append(call.attributes["problem"])
    except Exception:
        traceback.print_exc()
        return False
    return True


@functools.cache
def _register():
    built = library_of_file("host_handler.cc")
    set_pointer(built, "run_slice", _run_slice)
    for family in ("convolution", "kernel"):
        jax.ffi.register_ffi_target(ffi.target_name(family), jax.ffi.pycapsule(built.handler))


def rules_for_cuda():
    """The lowering rules of our primitives."""
    table = mlir._platform_specific_lowerings["cuda"]
    return {p: entry for p, entry in table.items() if entry.rule is core._lower_for_cuda}


_in_force = jax.make_user_context(False)


@contextlib.contextmanager
def handlers(on_gpu=False):
    """Inside, the CPU lowers our primitives as CUDA does, and is the platform `install()` takes.

    Results start as poison. With `on_gpu`, the real plans then run on copies of the buffers.
    """
    _register()
    emit = ffi.run

    def noting(call, problem, *rest, **more):
        key = f"{call.attributes['problem']} {ffi.extension.convolution_key(call.attributes)}"
        _calls[key] = call, problem, on_gpu
        return emit(
            ffi.Call(call.family, {**call.attributes, "problem": key}), problem, *rest, **more
        )

    with (
        mock.patch.dict(mlir._platform_specific_lowerings["cpu"], rules_for_cuda()),
        mock.patch.object(ffi, "run", noting),
        mock.patch.object(override, "_PLATFORM", "cpu"),
        mock.patch.object(selection, "local_gpu", return_value=None),
        jax.default_device(jax.devices("cpu")[0]),
        _in_force(True),
    ):
        yield
