"""Repairs the NaNs that added zeros cause, by csrc/kernels/convolution/nan_repair.cu.

Folded filters hold zeros that the true filter lacks. Zero times infinity is NaN,
which would then reach positions, or whole groups, that do not depend on that infinity.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_cudnn_ops.core import custom_call
from jax_cudnn_ops.core.custom_call import Call, complete_call
from jax_cudnn_ops.core.problem import Slicing, Tensor
from jax_cudnn_ops.core.rewrite import Postprocess
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.routes.kernels import convolution_constants

_THREADS = 2**18
_FEWEST_THREADS_A_SAMPLE = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class NanRepair(Convolution):
    """Takes a convolution's operands, a flag for each suspect sample, and its result."""

    @property
    def name(self) -> str:
        return "nan_repair_conv"

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (*super().operands, Tensor((self.batch,), "uint8"), *self.results)


def _call(repair: NanRepair) -> Call:
    threads = max(_THREADS // repair.batch, _FEWEST_THREADS_A_SAMPLE)
    call = Call("kernel", {"kernel": "mend", **convolution_constants(repair)})
    return complete_call(call, repair, {"THREADS_A_SAMPLE": threads, "workspace": 0})


def _repaired(
    repair: NanRepair,
    slicing: Slicing,
    convolve: Callable[..., Arrays],
    source: jax.Array,
    w: jax.Array,
) -> Arrays:
    (result,) = convolve(source, w)
    # Either shows that something may have spread, so the smaller is searched.
    searched = source if source.size <= result.size else result
    suspects = jnp.any(~jnp.isfinite(searched), range(1, result.ndim)).astype("uint8")
    call = _call(repair.one_slice(slicing))
    return custom_call.run(call, repair, slicing, source, w, suspects, result, in_place=True)


def nan_repair(problem: Convolution) -> Postprocess | None:
    """None for a kernel gradient: the zeros' own gradients are dropped, and touch no other."""
    if problem.kind == "kernel_gradient":
        return None
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    repair = dataclasses.replace(NanRepair(**fields), features_last=problem.channels_last)
    source, result = problem.operands[0].nbytes, problem.results[0].nbytes
    # One launch searches for suspects. A partitioned call cannot work in place, so it copies.
    traffic = min(source, result) + 2 * result * problem.sliced
    return Postprocess(_call(repair), traffic, 2, functools.partial(_repaired, repair))
