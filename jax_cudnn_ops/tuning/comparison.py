"""Compares a plan's results with those of its operation's reference, which XLA runs on the GPU.

The reference takes a few samples. The plan takes its whole batch, in which those repeat.
"""

import contextlib
import dataclasses
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import joblib
import numpy as np
from jax import lax

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Call
from jax_cudnn_ops.core.errors import CudnnError
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.operation import operation_of, reference
from jax_cudnn_ops.core.options import Options, in_force
from jax_cudnn_ops.core.problem import FLOATS, Problem, Tensor
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.tuning.memory import Memory, NoRoomError, allocate_each, free_for_programs

_MOST_BYTES = 2**24  # Of the reference's tensors, unless one sample has more.
_SEED_STEP = 2**27 + 1  # Between operands, so that none repeats another.
_POISON = 0xFF  # As every byte, NaN in a float of any width.
_EXTREMES = Tensor((2,), "float64")


def _part_of(problem: Problem) -> Problem:
    most = min(problem.batch * _MOST_BYTES // problem.nbytes, problem.batch)
    samples = next((n for n in range(most, 1, -1) if problem.batch % n == 0), 1)
    return dataclasses.replace(problem, batch=samples)


@functools.partial(jax.jit, static_argnums=0)  # A model's problems share their shapes.
def _noise(tensor: Tensor, seed: jax.Array) -> jax.Array:
    """Values that every type holds exactly. Their mean is not zero, so no sum vanishes."""
    bits = lax.iota("uint32", tensor.size).reshape(tensor.shape) + seed
    for factor in (0x9E3779B1, 0x85EBCA6B):  # A hash compiles much faster than `jax.random`.
        bits = (bits ^ bits >> 15) * np.uint32(factor)
    if tensor.dtype not in FLOATS:
        return (bits >> 25).astype(tensor.dtype)
    return ((((bits >> 16) % 192).astype("float32") - 64) / 128).astype(tensor.dtype)


def _case(problem: Problem, seed: jax.Array) -> Arrays:
    """The part's operands and results, as they lie in memory."""
    part = _part_of(problem)
    drawn = [
        _noise(t, seed + np.uint32(_SEED_STEP * place)) for place, t in enumerate(part.operands)
    ]
    # Without the barrier, XLA would compile the noise into every use of it.
    operands = lax.optimization_barrier(operation_of(part).consistent_operands(part, drawn))
    results = reference(part, *operands)
    repeats = problem.batch // part.batch
    summed = [r for r, t in zip(results, part.results) if not t.batched]
    wholes = iter(problem.combined([lax.broadcast(each, (repeats,)) for each in summed]))
    results = [r if t.batched else next(wholes) for r, t in zip(results, part.results)]
    arrays = zip((*operands, *results), part.tensors)
    return [array.transpose(part.axis_order(tensor)).ravel() for array, tensor in arrays]


def _with_defaults() -> contextlib.ExitStack:
    """The user's settings are not meant for a program of ours."""
    stack = contextlib.ExitStack()
    for setting in (
        in_force(Options(route="reference")),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        stack.enter_context(setting)
    return stack


def _compile(problem: Problem, device: Any) -> Any:
    seed = jax.ShapeDtypeStruct((), "uint32", sharding=jax.sharding.SingleDeviceSharding(device))
    with _with_defaults():
        lowered = jax.jit(functools.partial(_case, problem)).lower(seed)
        return lowered.compile({"xla_gpu_autotune_level": 0})


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    # Kernels compile on every core meanwhile, and more threads would starve the one that times.
    return ThreadPoolExecutor(max(joblib.cpu_count() // 2, 1))


def _in_thread(pool: ThreadPoolExecutor, *call: Any) -> Future[Any]:
    """Outside the caller's trace and mesh, if Python still starts threads."""
    try:
        return pool.submit(*call)
    except RuntimeError:
        done: Future[Any] = Future()
        done.set_result(call[0](*call[1:]))
        return done


@functools.lru_cache(256)
def compile_reference(problem: Problem, device: Any) -> Future[Any]:
    """Starts to compile it."""
    return _in_thread(_compilers(), _compile, problem, device)


def _run_reference(program: Any) -> Arrays:
    with _with_defaults():
        return jax.block_until_ready(program(np.uint32(0)))


def _expected(problem: Problem, gpu: Gpu) -> Arrays:
    try:
        program = compile_reference(problem, gpu.device).result()
        needs = program.memory_analysis()
        if needs.output_size_in_bytes + needs.temp_size_in_bytes > free_for_programs(gpu):
            raise NoRoomError
        # Among the compilers, it would wait until all the program's references were compiled.
        with ThreadPoolExecutor(1) as runner:
            return _in_thread(runner, _run_reference, program).result()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise NoRoomError from error
        raise CudnnError(f"XLA cannot run the reference: {error}") from error


def _compare_call(tensor: Tensor, period: int) -> Call:
    sizes = {"count": tensor.size, "period": period}
    return Call("kernel", {"kernel": "compare", "ELEMENT": tensor.dtype, **sizes})


def compare_calls(problem: Problem) -> list[Call]:
    """The kernels that a comparison will need."""
    return [_compare_call(tensor, 1) for tensor in problem.results]


def _repeat_into(memory: Memory, array: jax.Array, gpu: Gpu) -> None:
    extension.copy_bytes(gpu.ordinal, memory.address, array.unsafe_buffer_pointer(), array.nbytes)
    done = array.nbytes
    while more := min(done, memory.size - done):
        extension.copy_bytes(gpu.ordinal, memory.address + done, memory.address, more)
        done += more


def difference(problem: Problem, plan: extension.Plan, gpu: Gpu) -> str | None:
    """How the plan's results differ from the reference's, if they do."""
    arrays, count = _expected(problem, gpu), len(problem.operands)
    sizes = [plan.workspace_bytes, _EXTREMES.nbytes, *(t.nbytes for t in problem.tensors)]
    workspace, extremes, *buffers = allocate_each(gpu, sizes)
    for buffer, array in zip(buffers[:count], arrays):
        _repeat_into(buffer, array, gpu)
    for buffer in (workspace, *buffers[count:]):
        extension.set_bytes(gpu.ordinal, buffer.address, buffer.size, _POISON)
    plan.time([buffer.address for buffer in buffers], workspace.address, 1, 1)

    results = zip(problem.results, buffers[count:], arrays[count:])
    for place, (tensor, buffer, expected) in enumerate(results):
        extension.set_bytes(gpu.ordinal, extremes.address, extremes.size, 0)
        addresses = [buffer.address, expected.unsafe_buffer_pointer(), extremes.address]
        extension.plan(gpu.ordinal, *_compare_call(tensor, expected.size)).time(addresses, 0, 1, 1)
        error, magnitude = extension.read_doubles(gpu.ordinal, extremes.address, 2)
        if error > problem.tolerance(tensor) * magnitude:
            return f"it differs from XLA's result by {error:.3g}, in values up to {magnitude:.3g}"
        if place == 0 and magnitude == 0:
            raise CudnnError("the test data give only zeros and NaN, which prove nothing")
    return None
