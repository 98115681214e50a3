"""Mocks of the CUDA driver, cuDNN and NVRTC, under which the real handlers run on the CPU.

They compute nothing. A library cannot be unloaded, so only a process of its own may `load` them.
"""

import ctypes
import functools
import re
from pathlib import Path

import host
import jax
from jax.interpreters import mlir

from jax_cudnn_ops import ffi, gpu, report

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
    _put(value, major if attribute & 0xFF == 75 else minor, ctypes.c_int)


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
    binary = Path(ffi.extension.__file__).read_bytes().decode("latin-1")
    words = "long a, long b, long c, long d, long e, long f"
    for soname, prefix in LIBRARIES.items():
        names = sorted(set(re.findall(rf"({prefix}[A-Z]\w+)\0", binary, re.ASCII)))
        stubs = (f'long {n}({words}) {{ return answer("{n}", a, b, c, d, e, f); }}' for n in names)
        source = f'extern "C" {{ long (*answer)(const char*, {words}); {"".join(stubs)} }}'
        host.set_pointer(host.library(source, f"-Wl,-soname,{soname}"), "answer", _answer)

    shim = host.library_of_file("mock_stages.cc")
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    cpu = jax.devices("cpu")[0]
    jax.ffi.register_ffi_type("state", ffi.extension.state_type())
    for family, stages in ffi.extension.handlers().items():
        for stage in ("initialize", "execute"):
            host.set_pointer(shim, stage, unwrap(stages[stage], None))
        ours = {"instantiate": stages["instantiate"], "execute": jax.ffi.pycapsule(shim.handler)}
        jax.ffi.register_ffi_target(ffi.target_name(family), ours)
    host.set_pointer(shim, "answer", _answer)
    mlir._platform_specific_lowerings["cpu"].update(host.rules_for_cuda())
    report._platform_of = lambda devices: "gpu"
    gpu._find = functools.cache(
        lambda: gpu._start_cudnn(gpu.Gpu(cpu, 0, "Mock GPU", settings["architecture"]))
    )
