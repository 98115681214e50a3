"""The norms and their derivatives, by formula."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_ops.core.arrays import widened
from jax_cudnn_ops.core.route import Arrays
from jax_cudnn_ops.ops.activation.reference import activate, derive
from jax_cudnn_ops.ops.norm.moments import mean_of
from jax_cudnn_ops.ops.norm.problem import ChannelNorm, Norm, RowNorm


def before_activation(x: jax.Array, *affine: jax.Array) -> jax.Array:
    center, scale, offset = affine
    return (widened(x) - center) * scale + offset


def derived(problem: Norm, z: jax.Array, direction: jax.Array) -> jax.Array:
    return derive(problem.activation, z, direction, slope=problem.slope)


def by_channel(problem: ChannelNorm, x: jax.Array, *rest: jax.Array) -> Arrays:
    x = widened(x)
    if problem.kind == "moments":
        mean = mean_of(x, problem.axes)
        return [mean, jnp.square(x - mean).mean(problem.axes, keepdims=True)]
    center, scale, offset, *directions = rest
    z = before_activation(x, center, scale, offset)
    if problem.kind == "gradient":
        g = derived(problem, z, *directions)
        return [terms.sum(problem.axes, keepdims=True) for terms in (g * (x - center), g)]
    dx, dscale, doffset = directions
    dz = dx * scale + (x - center) * dscale + doffset
    return [derived(problem, z, dz).astype(problem.result_dtype)]


def by_row(problem: RowNorm, *operands: jax.Array) -> Arrays:
    def forward(
        x: jax.Array, weight: jax.Array, bias: jax.Array, *residual: jax.Array
    ) -> jax.Array:
        x, axes = widened(x), tuple(range(-len(problem.row), 0))
        for _ in range(2 * problem.centered):  # As the kernel does, for a large mean.
            x -= x.mean(axes, keepdims=True)
        x *= lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + problem.eps)
        weight, bias = (
            lax.broadcast_to_rank(each.reshape(problem.row), x.ndim) for each in (weight, bias)
        )
        z = sum(map(widened, residual), x * weight + bias)
        return activate(problem.activation, z, slope=problem.slope).astype(problem.result_dtype)

    primals, directions = operands[: len(problem.primals)], operands[len(problem.primals) :]
    if problem.kind == "gradient":
        return list(jax.vjp(forward, *primals)[1](*directions))
    return [jax.jvp(forward, primals, directions)[1] if directions else forward(*primals)]
