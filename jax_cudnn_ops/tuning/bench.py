"""Device memory and test data on which to time and compare a problem's candidates."""

import math
import sys
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_cudnn_ops.ffi import Attributes, Call, extension
from jax_cudnn_ops.gpu import Gpu
from jax_cudnn_ops.problem import Convolution, Pooling, Problem, Sizes, Tensor
from jax_cudnn_ops.tuning.compiled_code import start_compiling

_BLOCK = 2**20
_FEWEST_BLOCKS = 32
_MOST_SPARE_BLOCKS = 256
_ALIGNMENT = 256
_HELPER_THREADS = 2**17
_POISON = 0
# Of the largest magnitude: a few roundings of the result, or the accumulator's drift.
_TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2, "float32": 1e-3, "float64": 1e-10}
_TF32_TOLERANCE = 5e-3


class NoRoomError(Exception):
    """JAX's memory pool cannot spare what timing needs."""


def free_bytes(gpu: Gpu) -> int:
    stats = gpu.device.memory_stats() or {}
    return stats.get("bytes_limit", sys.maxsize) - stats.get("bytes_in_use", 0)


class _Memory(NamedTuple):
    owner: Any
    address: int
    size: int


def _empty(gpu: Gpu, shape: Sizes) -> jax.Array:
    with jax.default_device(gpu.device):
        return jax.lax.empty(shape, jnp.uint8)


def _allocate(gpu: Gpu, size: int) -> _Memory:
    """Borrows from JAX's pool."""
    room = free_bytes(gpu)
    blocks = -(-size // _BLOCK)
    if blocks * _BLOCK > room:
        raise NoRoomError
    # Each new size costs a compilation, so sizes are rounded up while memory is plentiful.
    step = min(max(1 << (blocks - 1).bit_length(), _FEWEST_BLOCKS), _MOST_SPARE_BLOCKS)
    rounded = -(-blocks // step) * step
    if 4 * rounded * _BLOCK < room:
        blocks = rounded
    try:
        # Waiting also lets earlier work finish, which may still be using this memory.
        owner = _empty(gpu, (blocks, _BLOCK)).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise NoRoomError from error
        raise
    return _Memory(owner, owner.unsafe_buffer_pointer(), blocks * _BLOCK)


def _helper_call(kernel: str, dtype: str) -> Call:
    return Call("kernel", {"kernel": kernel, "ELEMENT": dtype})


def _helper_calls(problem: Problem) -> list[Call]:
    """The kernels that a problem's bench launches."""
    filled = {"uint8", *(tensor.dtype for tensor in problem.tensors)}
    fills = [_helper_call("fill", dtype) for dtype in filled]
    return fills + [_helper_call("compare", tensor.dtype) for tensor in problem.results]


class Bench:
    """Random operands for one problem, two sets of results, and a workspace."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self._problem, self._gpu = problem, gpu
        compiling = [start_compiling(call, gpu) for call in _helper_calls(problem)]
        tensors = [*problem.operands, *problem.results, *problem.results, Tensor((2,), "float64")]
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        self._memory = _allocate(gpu, sum(sizes))
        # What rounding left over often saves a second allocation.
        spare = self._memory.size - sum(sizes)
        self._workspace = _Memory(None, self._memory.address + sum(sizes), spare)
        *addresses, self._extremes = (
            self._memory.address + sum(sizes[:i]) for i in range(len(sizes))
        )
        operands, results = len(problem.operands), len(problem.results)
        self._operands = addresses[:operands]
        self._results = addresses[operands : operands + results], addresses[operands + results :]
        wait(compiling)
        for seed, (tensor, address) in enumerate(zip(problem.operands, self._operands)):
            bound = 256
            if isinstance(problem, Pooling) and tensor.dtype != problem.dtype:
                bound = math.prod(problem.window)  # These are taps.
            self._fill(tensor, address, seed, bound)

    def time(self, plan: extension.Plan, launches: int = 1, rounds: int = 1) -> list[float]:
        """Microseconds a launch, in each round. The plan may be for a smaller problem."""
        return self._run(plan, self._results[0], launches, rounds)

    def agree(self, first: extension.Plan, second: extension.Plan) -> bool:
        """Whether two plans write the same results, every element of them."""
        for seed, (plan, addresses) in enumerate(zip((first, second), self._results)):
            for tensor, address in zip(self._problem.results, addresses):
                self._fill(tensor, address, seed, _POISON)
            self._run(plan, addresses, 1, 1)
        return all(map(self._match, self._problem.results, *self._results))

    def _run(
        self, plan: extension.Plan, results: Sequence[int], launches: int, rounds: int
    ) -> list[float]:
        if plan.workspace_bytes > self._workspace.size:
            self._workspace = _Memory(None, 0, 0)  # Frees the old one first.
            self._workspace = _allocate(self._gpu, plan.workspace_bytes)
        return plan.time([*self._operands, *results], self._workspace.address, launches, rounds)

    def _match(self, tensor: Tensor, first: int, second: int) -> bool:
        self._fill(Tensor((16,), "uint8"), self._extremes, 0, 1)
        self._helper("compare", tensor, [first, second, self._extremes])
        difference, magnitude = extension.read_doubles(self._gpu.ordinal, self._extremes, 2)
        problem, tolerance = self._problem, _TOLERANCES.get(tensor.dtype, 0.0)
        if isinstance(problem, Convolution) and problem.uses_tf32:
            tolerance = _TF32_TOLERANCE
        return difference <= tolerance * magnitude

    def _fill(self, tensor: Tensor, address: int, seed: int, bound: int) -> None:
        self._helper("fill", tensor, [address], seed, bound)

    def _helper(self, kernel: str, tensor: Tensor, addresses: list[int], *scalars: int) -> None:
        attributes: Attributes = {
            **_helper_call(kernel, tensor.dtype).attributes,
            "threads": min(tensor.size, _HELPER_THREADS),
            "slice_bytes": [tensor.nbytes] * len(addresses),
            "scalars": [tensor.size, *scalars],
        }
        extension.plan(self._gpu.ordinal, "kernel", attributes).time(addresses, 0, 1, 1)
