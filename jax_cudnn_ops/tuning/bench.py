"""Test data on which to time a problem's candidates."""

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.problem import Distribution, Problem, Tensor
from jax_cudnn_ops.tuning.memory import Memory, allocate, allocate_each

# Most workspaces fit in this, and then need no allocation of their own.
_FIRST_WORKSPACE = 2**23


def _fill_call(tensor: Tensor, seed: int, data: Distribution) -> Call:
    values: Attributes = {"range": [data.least, data.most], "exponent": data.exponent, "seed": seed}
    return Call(
        "kernel", {"kernel": "fill", "ELEMENT": tensor.dtype, "count": tensor.size, **values}
    )


def fill_calls(problem: Problem) -> list[Call]:
    """One for each operand."""
    return [_fill_call(t, seed, problem.test_data(t)) for seed, t in enumerate(problem.operands)]


class Bench:
    """Random operands, results and a workspace."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self._gpu = gpu
        sizes = [tensor.nbytes for tensor in problem.tensors]
        self._workspace, *self._buffers = allocate_each(gpu, [_FIRST_WORKSPACE, *sizes])
        for call, buffer in zip(fill_calls(problem), self._buffers):
            extension.plan(gpu.ordinal, *call).time([buffer.address], 0, 1, 1)
        for place, array in problem.constant_operands().items():
            extension.write_bytes(gpu.ordinal, self._buffers[place].address, array.tobytes())

    def time(self, plan: extension.Plan, launches: int = 1, rounds: int = 1) -> list[float]:
        """Microseconds a launch, in each round. The plan may be for a smaller problem."""
        if plan.workspace_bytes > self._workspace.size:
            self._workspace = Memory(None, 0, 0)  # Frees the old one first.
            self._workspace = allocate(self._gpu, plan.workspace_bytes)
        addresses = [buffer.address for buffer in self._buffers]
        return plan.time(addresses, self._workspace.address, launches, rounds)
