"""Runs our kernels under compute-sanitizer's memcheck and racecheck: `./run sanitize`.

Each tool must first find a planted fault. JAX stays off the GPU, because its pool would hide an
overrun: every buffer is an allocation of its own, of its exact size.
"""

import argparse
import collections
import ctypes
import dataclasses
import itertools
import os
import subprocess
import sys

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}

import joblib
import numpy as np

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Call
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.operation import operation_of
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.tuning.compiled_code import compile_within

from support import load_nvrtc, pick
from support.convolution_classes import (
    KINDS,
    any_direct,
    any_tensor_core,
    large_windows,
    wide_and_dilated,
)
from support.forcing import SOME_GPU, every_candidate
from support.hand_made_calls import sound_calls
from support.programs import with_random_programs
from support.random_problems import FAMILIES, narrow_layer, problems_in, random_case
from support.wgmma import random_call

# Each tool's planted fault, what it says of that, and what it says of a clean run.
TOOLS = {
    "memcheck": ("overrun", "Invalid __global__ write", "ERROR SUMMARY: 0 errors"),
    "racecheck": ("race", "Race reported", "RACECHECK SUMMARY: 0 hazards"),
}
# Every thread of a block writes one word of shared memory, and reads it, without a barrier.
RACE = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry fill(.param .u64 data, .param .u64 count, .param .u64 seed,
                     .param .u64 least, .param .u64 most, .param .u64 exponent) {
  .shared .align 4 .b32 word;
  .reg .b32 value;
  .reg .b64 address;
  mov.u32 value, %tid.x;
  st.volatile.shared.b32 [word], value;
  ld.volatile.shared.b32 value, [word];
  ld.param.u64 address, [data];
  st.b32 [address], value;
  ret;
}
"""
FINITE, HUGE, NAN = 0x3C, 0x7B, 0xFF  # As every byte of a float of any width.


class Device:
    def __init__(self):
        self._driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.byref(major), 75, 0)
        self._call("cuDeviceGetAttribute", ctypes.byref(minor), 76, 0)
        self.gpu = Gpu(None, 0, "", 10 * major.value + minor.value)

    def _call(self, function, *arguments):
        status = getattr(self._driver, function)(*arguments)
        assert status == 0, f"{function} returned {status}"

    def launch(self, call, second=FINITE, spoiled=None):
        """`second` fills the second buffer, which may be a grid. A third of `spoiled` is NaN."""
        sizes = [*call.attributes["slice_bytes"], call.attributes.get("workspace") or 1]
        buffers = [ctypes.c_uint64() for _ in sizes]
        for place, (buffer, size) in enumerate(zip(buffers, map(ctypes.c_size_t, sizes))):
            # Given nothing but NaN, the repair computes every element.
            value = NAN if (call.attributes["kernel"], place) == ("mend", 3) else FINITE
            value = second if place == 1 else value
            self._call("cuMemAlloc_v2", ctypes.byref(buffer), size)
            self._call("cuMemsetD8_v2", buffer, value, size)
            if place == spoiled:
                third = size.value // 12 * 4  # Whole elements.
                middle = ctypes.c_uint64(buffer.value + third)
                self._call("cuMemsetD8_v2", middle, NAN, ctypes.c_size_t(third))
        self._call("cuCtxSynchronize")
        *addresses, workspace = (buffer.value for buffer in buffers)
        extension.plan(0, *call).time(addresses, workspace, 1, 1)
        for buffer in buffers:
            self._call("cuMemFree_v2", buffer)


def tuners_kernel(name, sizes, count):
    data = {"count": count, "range": [0, 1], "exponent": 0, "seed": 0, "slice_bytes": sizes}
    data["period"] = count
    return Call("kernel", {"kernel": name, "ELEMENT": "float32", **data})


def problems(seeds, rng):
    for family in FAMILIES:
        for _ in range(
            seeds * (4 if family in ("real_layer", "interpolate", "grid_sample") else 1)
        ):
            yield from problems_in(random_case(family, rng))
    for _ in range(3 * seeds):
        yield from problems_in(narrow_layer(rng))
    # The kernels that use shared memory, which few of those problems reach.
    makers = any_direct, large_windows, any_tensor_core
    for make, kind, _ in itertools.product(makers, KINDS, range(3 * seeds)):
        problem = dataclasses.replace(make(rng), kind=kind)
        yield pick(rng, problem, *[with_random_programs(problem, rng)] * 2)
    yield from (wide_and_dilated(rng) for _ in range(seeds))


def own_calls(seeds, architecture=90):
    """For each random problem, one candidate of each kernel that could come to run it."""
    yield tuners_kernel("fill", [4000], 1000)
    yield tuners_kernel("compare", [4000, 4000, 16], 1000)
    yield from (call for _, call in sound_calls().values() if call.family == "kernel")
    scatter, _ = sound_calls()["grid_sample_image_gradient"]
    (route,), options = operation_of(scatter).routes, Options(deterministic=True)
    yield route.candidates(scatter, options, None)[0].call(scatter, options)
    rng = np.random.default_rng(13)
    for problem in problems(seeds, rng):
        by_kernel = {}
        for _, call in every_candidate(problem, SOME_GPU):
            if call.family == "kernel":
                by_kernel.setdefault(call.attributes["kernel"], []).append(call)
        yield from (pick(rng, *calls) for calls in by_kernel.values())
    if architecture == 90:
        yield from (random_call(kind, rng) for kind in KINDS * 3 * seeds)


def launch(what, seeds):
    load_nvrtc()
    device = Device()
    calls = list(own_calls(seeds, device.gpu.architecture)) if what == "kernels" else []
    if what == "overrun":
        calls = [tuners_kernel("fill", [4000], 1001)]
    elif what == "race":
        calls = [tuners_kernel("fill", [4000], 1000)]
        extension.keep_code(
            extension.kernel_key(calls[0].attributes, device.gpu.architecture), RACE
        )
    extension.set_usable_cores(joblib.cpu_count())
    compile_within(600, calls, device.gpu)
    for call in calls:
        is_sampling = call.attributes["kernel"].startswith("grid_sample")
        for value in (FINITE, HUGE, HUGE | 0x80, NAN) if is_sampling else (FINITE,):
            device.launch(call, value)
        if call.attributes["kernel"].startswith("wgmma"):  # A tile with a NaN runs in TF32.
            device.launch(call, spoiled=0)
            device.launch(call, spoiled=1)
    counts = collections.Counter(call.attributes["kernel"] for call in calls)
    print(f"{len(calls)} launches:", ", ".join(f"{n} {name}" for name, n in counts.most_common()))


def sanitized(tool, what, seeds):
    command = ["compute-sanitizer", "--tool", tool, sys.executable, "-m", "support.sanitize"]
    command += ["--launch", what, "--seeds", str(seeds)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--seeds", type=int, default=4, help="random problems an operation")
    parser.add_argument("--launch", choices=("kernels", "overrun", "race"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.launch:
        return launch(arguments.launch, arguments.seeds)
    for tool in arguments.tools:
        fault, report, clean = TOOLS[tool]
        if report not in (planted := sanitized(tool, fault, 0)).stdout:
            sys.exit(f"{planted.stdout}\n{tool} missed a planted {fault}, so it proves nothing")
        done = sanitized(tool, "kernels", arguments.seeds)
        print(f"{tool} found the planted {fault}. On our kernels:\n{done.stdout}")
        if done.returncode or clean not in done.stdout:
            sys.exit(f"{tool} failed")


if __name__ == "__main__":
    main()
