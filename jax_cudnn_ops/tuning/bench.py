"""Test data on which to time a problem's candidates, and to compare their results."""

import itertools
from collections.abc import Sequence

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.problem import FLOATS, Distribution, Problem, Tensor
from jax_cudnn_ops.tuning.memory import Memory, allocate

_ALIGNMENT = 256
_POISON = 0xFF  # As every byte, NaN in a float of any width.
_EXTREMES = Tensor((2,), "float64")
# Most workspaces fit in this, and then need no allocation of their own.
_FIRST_WORKSPACE = Tensor((2**23,), "uint8")


def _fill_call(tensor: Tensor, seed: int, data: Distribution) -> Call:
    values: Attributes = {"range": [data.least, data.most], "exponent": data.exponent, "seed": seed}
    return Call(
        "kernel", {"kernel": "fill", "ELEMENT": tensor.dtype, "count": tensor.size, **values}
    )


def fill_calls(problem: Problem) -> list[Call]:
    """One for each operand."""
    return [_fill_call(t, seed, problem.test_data(t)) for seed, t in enumerate(problem.operands)]


def _compare_call(tensor: Tensor) -> Call:
    return Call("kernel", {"kernel": "compare", "ELEMENT": tensor.dtype, "count": tensor.size})


class Bench:
    """Random operands, results and a workspace. `comparing` adds a second set of results."""

    def __init__(self, problem: Problem, gpu: Gpu, comparing: bool = False) -> None:
        self._problem, self._gpu = problem, gpu
        tensors = [_FIRST_WORKSPACE, _EXTREMES, *problem.tensors, *problem.results * comparing]
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        self._memory = allocate(gpu, sum(sizes))
        workspace, self._extremes, *addresses = itertools.accumulate(
            sizes[:-1], initial=self._memory.address
        )
        self._workspace = Memory(None, workspace, _FIRST_WORKSPACE.nbytes)
        operands, results = len(problem.operands), len(problem.tensors)
        self._operands = addresses[:operands]
        self._results = addresses[operands:results], addresses[results:]
        for call, address in zip(fill_calls(problem), self._operands):
            self._launch(call, address)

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
            self._workspace = Memory(None, 0, 0)  # Frees the old one first.
            self._workspace = allocate(self._gpu, plan.workspace_bytes)
        return plan.time([*self._operands, *results], self._workspace.address, launches, rounds)

    def _match(self, tensor: Tensor, first: int, second: int) -> bool:
        extension.set_bytes(self._gpu.ordinal, self._extremes, _EXTREMES.nbytes, 0)
        self._launch(_compare_call(tensor), first, second, self._extremes)
        difference, magnitude = extension.read_doubles(self._gpu.ordinal, self._extremes, 2)
        return difference <= self._problem.tolerance(tensor) * magnitude

    def _launch(self, call: Call, *addresses: int) -> None:
        extension.plan(self._gpu.ordinal, *call).time(addresses, 0, 1, 1)
