"""Very long filters by JAX's FFT, under `allow_inexact=True`."""

import math

import jax
import jax.numpy as jnp
import scipy  # It loads scipy.fft at first use, which spares every other program that time.
from jax import lax

from jax_cudnn_ops.core.arrays import widened
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import FLOATS
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.reference import Geometry, batch_groups_as_features

REASON = "JAX's FFT is faster for so long a filter (allow_inexact)"
_FEWEST_TAPS = 4096


def suits(problem: Convolution, options: Options) -> bool:
    if not (options.allow_inexact and options.route == "auto" and problem.dtype in FLOATS):
        return False
    if problem.is_symbolic or problem.rank > 3 or {*problem.stride, *problem.dilation} != {1}:
        return False
    # Each plane becomes a spectrum as long as the padded image. That counts as workspace.
    length = math.prod(n + k for n, k in zip(problem.output, problem.window))
    planes = sum(math.prod(tensor.shape[:2]) for tensor in problem.bare.tensors)
    spectra = planes * length * max(jnp.dtype(problem.dtype).itemsize, 4)
    shortest = min(map(math.prod, (problem.image, problem.window, problem.output)))
    return shortest >= _FEWEST_TAPS and spectra <= options.workspace_limit


def correlate(
    problem: Convolution, lhs: jax.Array, rhs: jax.Array, geometry: Geometry
) -> jax.Array:
    """An unstrided lax convolution."""
    groups = geometry.feature_groups * geometry.batch_groups
    lhs = widened(batch_groups_as_features(lhs, geometry.batch_groups))
    lhs = jnp.pad(lhs, [(0, 0), (0, 0), *geometry.padding])
    # The results that wrap around lie beyond those that are kept.
    lengths = [scipy.fft.next_fast_len(n, real=True) for n in lhs.shape[2:]]
    axes = range(2, lhs.ndim)
    x, w = (jnp.fft.rfftn(array, lengths, axes) for array in (lhs, widened(rhs)))
    x, w = x.reshape(len(x), groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    y = jnp.einsum("ngc...,gfc...->ngf...", x, w.conj(), precision=lax.Precision.HIGHEST)
    y = jnp.fft.irfftn(y.reshape(len(y), -1, *y.shape[3:]), lengths, axes)
    return y[..., *map(slice, problem.results[0].shape[2:])].astype(problem.result_dtype)
