"""Mocks of the CUDA driver, cuDNN and NVRTC, under which the real handlers run on the CPU.

Our kernels run on the host's stand-in once `settings["runs_kernels"]` is set. cuDNN computes
nothing. A library cannot be unloaded, so only a process of its own may `load` them.
"""

import ctypes
import functools
import itertools
import re
from pathlib import Path

import jax
import numpy as np
from jax.interpreters import mlir

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core import gpu
from jax_cudnn_ops.core.custom_call import target_name
from jax_cudnn_ops.diagnostics import explain

from support import host, native
from support.host import kernels

ENGINES = 3
# From cudnn_graph.h.
_INT64, _DESCRIPTOR, _HEURISTIC_RESULTS, _ENGINE_OF_CONFIG, _ENGINE_INDEX = 3, 15, 202, 300, 1301
_DATA_POINTERS = 1001
NOT_SUPPORTED, PART_MISSING, PARTS_DIFFER, OUT_OF_MEMORY = 3000, 1008, 1002, 4004
OUT_OF_DEVICE_MEMORY = 2  # The driver's.

calls = []  # The names of the functions called.
failing = {}  # The functions that fail, and their statuses.
settings = {"cudnn": 91900, "architecture": 90, "free_bytes": 2**34, "cuda": 13000}
settings |= {"driver": 13000, "runs_kernels": False}
pointers = []  # Those that cuDNN was last given.
on_call = {}  # What else happens in a function.
_memory, _sources, _functions = {}, [], []
_text = ctypes.create_string_buffer(b"MOCK_FAILURE")


def _put(address, value, kind=ctypes.c_int64):
    kind.from_address(address).value = value


def _get_attribute(_, name, kind, most, count, values, *_rest):
    name, kind = name & 0xFFFFFFFF, kind & 0xFFFFFFFF
    if kind == _INT64:
        _put(values, len(calls) % ENGINES if name == _ENGINE_INDEX else 0)
    parts = {_HEURISTIC_RESULTS: 4 * ENGINES, _ENGINE_OF_CONFIG: 1}
    _put(count, parts.get(name, 0) if kind == _DESCRIPTOR else int(kind == _INT64))


def _set_attribute(_, name, kind, count, values, *_rest):
    if name & 0xFFFFFFFF == _DATA_POINTERS:
        pointers[:] = (ctypes.c_long * count).from_address(values)


def _device_attribute(value, attribute, *_):
    major, minor = divmod(settings["architecture"], 10)
    # From cuda.h: the capability, multiprocessors, clocks, bus width and shared memory.
    values = {75: major, 76: minor, 16: 132, 13: 1_980_000, 36: 2_619_000, 37: 5120, 97: 227 << 10}
    values[38] = 50 << 20  # The L2 cache.
    _put(value, values[attribute & 0xFF], ctypes.c_int)


def _allocate(pointer, size, *_):
    block = np.empty(size + 256, "uint8")
    _memory[address := -(-block.ctypes.data // 256) * 256] = block
    _put(pointer, address)


def _create_program(program, source, *_):
    _put(program, len(_sources))
    _sources.append(ctypes.string_at(source).decode())


def _get_function(function, module, name, *_):
    _put(function, len(_functions))
    _functions.append((_sources[module - 1], ctypes.string_at(name).decode()))


def _launch(function, blocks, _y, _z, threads, _ty, _tz, shared_bytes, stream, arguments, _extra):
    source, name = _functions[function]
    pointers = ctypes.cast(arguments, ctypes.POINTER(ctypes.POINTER(ctypes.c_long)))
    words = [pointer[0] for pointer in itertools.takewhile(bool, pointers)]
    if settings["runs_kernels"]:
        sizes = (n & 0xFFFFFFFF for n in (blocks, threads, shared_bytes))
        kernels.launch(kernels.compiled(source), name, words, *sizes)
    elif name == "compare":  # It finds no error, in values up to 1.
        _put(words[2] + 8, 1, ctypes.c_double)


def _copy(to, source, size, *_):
    ctypes.memmove(to, source, size)


_EFFECTS = {
    "cuDriverGetVersion": lambda version, *_: _put(version, settings["driver"], ctypes.c_int),
    "cuGetErrorName": lambda status, name, *_: _put(name, ctypes.addressof(_text)),
    "cuLaunchKernel": _launch,
    "cuMemAlloc_v2": _allocate,
    "cuMemFree_v2": lambda address, *_: _memory.pop(address),
    "cuMemcpyDtoDAsync_v2": _copy,
    "cuMemcpyDtoH_v2": _copy,
    "cuMemcpyHtoDAsync_v2": _copy,
    "cuMemsetD8Async": lambda at, value, size, *_: ctypes.memset(at, value & 0xFF, size),
    "cuModuleGetFunction": _get_function,
    "nvrtcCreateProgram": _create_program,
    # The code is the number of its source, and so is the module.
    "nvrtcGetCUBIN": lambda program, code, *_: _put(code, program + 1, ctypes.c_int),
    "cuDeviceGetAttribute": _device_attribute,
    "cuEventCreate": lambda event, *_: _put(event, len(calls)),
    "cuEventElapsedTime": lambda time, *_: _put(time, 1, ctypes.c_float),
    "cuMemGetInfo_v2": lambda free, *_: _put(free, settings["free_bytes"]),
    "cuModuleLoadData": lambda module, code, *_: _put(
        module, ctypes.c_int.from_address(code).value
    ),
    "cudnnBackendGetAttribute": _get_attribute,
    "cudnnBackendSetAttribute": _set_attribute,
    "cudnnCreate": lambda handle, *_: _put(handle, 1),
    "nvrtcGetCUBINSize": lambda _, size, *rest: _put(size, 4),
    "nvrtcGetNumSupportedArchs": lambda count, *_: _put(count, 1, ctypes.c_int),
    "nvrtcGetSupportedArchs": lambda first, *_: _put(first, 90, ctypes.c_int),
}


_WORDS = "abcdefghijk"


@ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, *[ctypes.c_long] * len(_WORDS))
def _answer(name, *arguments):
    name = name.decode()
    calls.append(name)
    if name == "cudnnGetVersion":
        return settings["cudnn"]
    if name == "cudnnGetCudartVersion":
        return settings["cuda"]
    on_call.get(name, lambda: None)()
    if name == "cudnnGetErrorString":
        return ctypes.addressof(_text)
    if name == "cuDeviceGet":
        calls.append(f"device {arguments[1] & 0xFF}")
    if name in failing:
        return failing[name]
    status = _EFFECTS.get(name, lambda *_: None)(*arguments)
    return status if name == "cuMemAlloc_v2" and status else 0


def shim():
    return native.handler_library(Path(__file__).with_name("mock_stages.cc"))


def load(nvrtc_versions=(13,)):
    """Puts the mocks in the libraries' place, and has the CPU lower and run calls as CUDA does."""
    binary = Path(extension.__file__).read_bytes().decode("latin-1")
    words, passed = ", ".join(f"long {word}" for word in _WORDS), ", ".join(_WORDS)
    libraries = {"libcuda.so.1": "cu", "libcudnn.so.9": "cudnn"}
    libraries |= {f"libnvrtc.so.{major}": "nvrtc" for major in nvrtc_versions}
    for soname, prefix in libraries.items():
        names = sorted(set(re.findall(rf"({prefix}[A-Z]\w+)\0", binary, re.ASCII)))
        names = [name for name in names if name != "nvrtcVersion"]
        version = (
            f"int nvrtcVersion(int* a, int* b) {{ *a = {soname.split('.')[-1]}; return *b = 0; }}"
        )
        stubs = (f'long {n}({words}) {{ return answer("{n}", {passed}); }}' for n in names)
        source = (
            f'extern "C" {{ long (*answer)(const char*, {words}); {"".join(stubs)} {version} }}'
        )
        native.set_pointer(native.library(source, f"-Wl,-soname,{soname}"), "answer", _answer)

    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    jax.ffi.register_ffi_type("state", extension.state_type())
    for family, stages in extension.handlers().items():
        for stage in ("initialize", "execute"):
            native.set_pointer(shim(), stage, unwrap(stages[stage], None))
        ours = {"instantiate": stages["instantiate"], "execute": jax.ffi.pycapsule(shim().handler)}
        jax.ffi.register_ffi_target(target_name(family), ours)
    native.set_pointer(shim(), "answer", _answer)
    mlir._platform_specific_lowerings["cpu"].update(host.rules_for_cuda())
    explain._platform_of = lambda devices: "gpu"
    gpu._cuda_devices = lambda: jax.devices("cpu")
    gpu._started = functools.cache(
        lambda device: gpu._start_cudnn(
            gpu.Gpu(device, device.id, "Mock GPU", settings["architecture"])
        )
    )
