"""Mocks of the CUDA driver, cuDNN and NVRTC, under which the real handlers run on the CPU.

They compute nothing. A library cannot be unloaded, so only a process of its own may `load` them.
"""

import ctypes
import functools
import re
from pathlib import Path

import jax
from jax.interpreters import mlir

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core import gpu
from jax_cudnn_ops.core.custom_call import target_name
from jax_cudnn_ops.diagnostics import explain

from support import host, native

LIBRARIES = {"libcuda.so.1": "cu", "libcudnn.so.9": "cudnn", "libnvrtc.so.13": "nvrtc"}
ENGINES = 3
# From cudnn_graph.h.
_INT64, _DESCRIPTOR, _HEURISTIC_RESULTS, _ENGINE_OF_CONFIG, _ENGINE_INDEX = 3, 15, 202, 300, 1301
NOT_SUPPORTED, PART_MISSING, PARTS_DIFFER, OUT_OF_MEMORY = 3000, 1008, 1002, 4004

calls = []  # The names of the functions called.
failing = {}  # The functions that fail, and their statuses.
settings = {"cudnn": 91900, "architecture": 90, "free_bytes": 2**34}
_text = ctypes.create_string_buffer(b"MOCK_FAILURE")


def _put(address, value, kind=ctypes.c_int64):
    kind.from_address(address).value = value


def _get_attribute(_, name, kind, most, count, values):
    name, kind = name & 0xFFFFFFFF, kind & 0xFFFFFFFF
    if kind == _INT64:
        _put(values, len(calls) % ENGINES if name == _ENGINE_INDEX else 0)
    parts = {_HEURISTIC_RESULTS: 4 * ENGINES, _ENGINE_OF_CONFIG: 1}
    _put(count, parts.get(name, 0) if kind == _DESCRIPTOR else int(kind == _INT64))


def _device_attribute(value, attribute, *_):
    major, minor = divmod(settings["architecture"], 10)
    # From cuda.h: the capability, multiprocessors, clocks, bus width and shared memory.
    values = {75: major, 76: minor, 16: 132, 13: 1_980_000, 36: 2_619_000, 37: 5120, 97: 227 << 10}
    _put(value, values[attribute & 0xFF], ctypes.c_int)


_EFFECTS = {
    "cuDeviceGetAttribute": _device_attribute,
    "cuEventCreate": lambda event, *_: _put(event, len(calls)),
    "cuEventElapsedTime": lambda time, *_: _put(time, 1, ctypes.c_float),
    "cuMemGetInfo_v2": lambda free, *_: _put(free, settings["free_bytes"]),
    "cuModuleLoadData": lambda module, *_: _put(module, 1),
    "cudnnBackendGetAttribute": _get_attribute,
    "cudnnCreate": lambda handle, *_: _put(handle, 1),
    "nvrtcGetCUBINSize": lambda _, size, *rest: _put(size, 4),
    "nvrtcGetNumSupportedArchs": lambda count, *_: _put(count, 1, ctypes.c_int),
    "nvrtcGetSupportedArchs": lambda first, *_: _put(first, 90, ctypes.c_int),
    "nvrtcVersion": lambda *parts: [_put(at, n, ctypes.c_int) for at, n in zip(parts, (13, 0))],
}


@ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, *[ctypes.c_long] * 6)
def _answer(name, *arguments):
    name = name.decode()
    calls.append(name)
    if name == "cudnnGetVersion":
        return settings["cudnn"]
    if name == "cudnnGetErrorString":
        return ctypes.addressof(_text)
    if name in failing:
        return failing[name]
    _EFFECTS.get(name, lambda *_: None)(*arguments)
    return 0


def load():
    """Puts the mocks in the libraries' place, and has the CPU lower and run calls as CUDA does."""
    binary = Path(extension.__file__).read_bytes().decode("latin-1")
    words = "long a, long b, long c, long d, long e, long f"
    for soname, prefix in LIBRARIES.items():
        names = sorted(set(re.findall(rf"({prefix}[A-Z]\w+)\0", binary, re.ASCII)))
        stubs = (f'long {n}({words}) {{ return answer("{n}", a, b, c, d, e, f); }}' for n in names)
        source = f'extern "C" {{ long (*answer)(const char*, {words}); {"".join(stubs)} }}'
        native.set_pointer(native.library(source, f"-Wl,-soname,{soname}"), "answer", _answer)

    shim = native.handler_library(Path(__file__).with_name("mock_stages.cc"))
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    cpu = jax.devices("cpu")[0]
    jax.ffi.register_ffi_type("state", extension.state_type())
    for family, stages in extension.handlers().items():
        for stage in ("initialize", "execute"):
            native.set_pointer(shim, stage, unwrap(stages[stage], None))
        ours = {"instantiate": stages["instantiate"], "execute": jax.ffi.pycapsule(shim.handler)}
        jax.ffi.register_ffi_target(target_name(family), ours)
    native.set_pointer(shim, "answer", _answer)
    mlir._platform_specific_lowerings["cpu"].update(host.rules_for_cuda())
    explain._platform_of = lambda devices: "gpu"
    gpu._find = functools.cache(
        lambda: gpu._start_cudnn(gpu.Gpu(cpu, 0, "Mock GPU", settings["architecture"]))
    )
