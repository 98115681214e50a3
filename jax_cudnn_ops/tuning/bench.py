"""Device memory and test data on which to time and compare a problem's candidates."""

import sys
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.problem import FLOATS, Distribution, Problem, Sizes, Tensor
from jax_cudnn_ops.tuning.compiled_code import start_compiling

_BLOCK = 2**20
_FEWEST_BLOCKS = 32
_MOST_SPARE_BLOCKS = 256
_ALIGNMENT = 256
# As every byte, NaN in a float of any width.
_POISON = 0xFF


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


def _fill_call(tensor: Tensor, seed: int, data: Distribution) -> Call:
    values: Attributes = {"range": [data.least, data.most], "exponent": data.exponent, "seed": seed}
    return Call(
        "kernel", {"kernel": "fill", "ELEMENT": tensor.dtype, "count": tensor.size, **values}
    )


def _compare_call(tensor: Tensor) -> Call:
    return Call("kernel", {"kernel": "compare", "ELEMENT": tensor.dtype, "count": tensor.size})


class Bench:
    """Random operands for one problem, two sets of results, and a workspace."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self._problem, self._gpu = problem, gpu
        fills = [
            _fill_call(t, seed, problem.test_data(t)) for seed, t in enumerate(problem.operands)
        ]
        calls = [*fills, *map(_compare_call, problem.results)]
        compiling = [start_compiling(call, gpu) for call in calls]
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
        for fill, address in zip(fills, self._operands):
            self._launch(fill, address)

    def time(self, plan: extension.Plan, launches: int = 1, rounds: int = 1) -> list[float]:
        """Microseconds a launch, in each round. The plan may be for a smaller problem."""
        return self._run(plan, self._results[0], launches, rounds)

    def agree(self, first: extension.Plan, second: extension.Plan) -> bool:
        """Whether two plans write the same results, every element of them."""
        for number, (plan, addresses) in enumerate(zip((first, second), self._results)):
            for tensor, address in zip(self._problem.results, addresses):
                # Integers have no NaN, so two that are left unwritten must differ.
                poison = _POISON - number * (tensor.dtype not in FLOATS)
                extension.set_bytes(self._gpu.ordinal, address, tensor.nbytes, poison)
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
        extension.set_bytes(self._gpu.ordinal, self._extremes, 16, 0)
        self._launch(_compare_call(tensor), first, second, self._extremes)
        difference, magnitude = extension.read_doubles(self._gpu.ordinal, self._extremes, 2)
        return difference <= self._problem.tolerance(tensor) * magnitude

    def _launch(self, call: Call, *addresses: int) -> None:
        extension.plan(self._gpu.ordinal, *call).time(addresses, 0, 1, 1)
