"""Undoes what added zeros do to results that are not finite, by csrc/kernels/mend.cu.

Folded, merged and banded filters hold zeros that the true filter lacks. Zero times infinity is NaN,
which would then reach positions, or whole groups, that do not depend on that infinity.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_cudnn_ops import ffi
from jax_cudnn_ops.problem import Convolution, Problem, Tensor
from jax_cudnn_ops.routes.own_kernels import convolution_constants
from jax_cudnn_ops.routes.route import complete_call

_THREADS = 2**18
_FEWEST_THREADS_A_SAMPLE = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mending(Convolution):
    """Takes a convolution's operands, a flag for each suspect sample, and its result."""

    @property
    def name(self) -> str:
        return "mend_conv"

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (*super().operands, Tensor((self.batch,), "uint8"), *self.results)


def mending_of(problem: Problem) -> Mending | None:
    """None for a kernel gradient: the zeros' own gradients are dropped, and touch no other."""
    if not isinstance(problem, Convolution) or problem.kind == "kernel_gradient":
        return None
    return Mending(**{**vars(problem), "features_last": problem.channels_last})


def traffic(problem: Problem) -> int:
    """The bytes read to find the suspects, and those copied where it may not work in place."""
    if not mending_of(problem):
        return 0
    source, result = problem.operands[0].nbytes, problem.results[0].nbytes
    return min(source, result) + 2 * result * problem.sliced


def call_for(mending: Problem) -> ffi.Call:
    assert isinstance(mending, Mending)
    threads = max(_THREADS // mending.batch, _FEWEST_THREADS_A_SAMPLE)
    launch = {"threads": threads * mending.batch, "THREADS_A_SAMPLE": threads, "workspace": 0}
    constants = {"kernel": "mend", **convolution_constants(mending)}
    return complete_call(ffi.Call("kernel", constants), mending, launch)


def mended(
    mending: Mending,
    slicing: ffi.Slicing,
    convolve: Callable[..., Sequence[jax.Array]],
    source: jax.Array,
    w: jax.Array,
) -> Sequence[jax.Array]:
    (result,) = convolve(source, w)
    # Either shows that something may have spread, so the smaller is searched.
    searched = source if source.size <= result.size else result
    suspects = jnp.any(~jnp.isfinite(searched), range(1, result.ndim)).astype("uint8")
    call = call_for(slicing.one_slice(mending))
    return ffi.run(call, mending, slicing, source, w, suspects, result, in_place=True)
