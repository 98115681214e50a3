"""What every primitive shares: abstract evaluation, eager calls, lowering and batching."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_cudnn_ops.core import jax_internals
from jax_cudnn_ops.core import options as scopes
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.operation import reference
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.selection import choose, effective_options

Axes = Sequence[int | None]


def varying_alike(*operands: jax.Array) -> list[jax.Array]:
    """Makes them vary over the same `shard_map` axes."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    return [
        jax.lax.pcast(operand, tuple(missing), to="varying") if missing else operand
        for operand, missing in zip(operands, (frozenset().union(*varying) - v for v in varying))
    ]


def bind(primitive: Primitive, problem: Problem, options: Options, *operands: jax.Array) -> Any:
    return primitive.bind(*varying_alike(*operands), problem=problem, options=options)


def merged(array: jax.Array, mapped_axis: int, into: int) -> jax.Array:
    """Makes a mapped axis the major part of axis `into` of the unmapped array."""
    array = jnp.moveaxis(array, mapped_axis, into)
    shape = array.shape
    return array.reshape(*shape[:into], shape[into] * shape[into + 1], *shape[into + 2 :])


def split(array: jax.Array, axis: int, *sizes: int) -> jax.Array:
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])


def mapped_size(operands: Sequence[jax.Array], axes: Axes) -> int:
    return next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)


def fold_into_batch(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    axes: Axes,
    problem: Problem,
    options: Options,
) -> Any:
    """The batching rule for a call whose mapped operands all have a batch axis."""
    size = mapped_size(operands, axes)
    folded = [
        merged(batching.bdim_at_front(operand, axis, size), 0, 0) if tensor.batched else operand
        for operand, axis, tensor in zip(operands, axes, problem.operands)
    ]
    results = bind(
        primitive, dataclasses.replace(problem, batch=size * problem.batch), options, *folded
    )
    results = jax.tree.map(lambda result: split(result, 0, size, problem.batch), results)
    return results, jax.tree.map(lambda _: 0, results)


def linear_in_last(primitive: Primitive) -> Callable[..., Any]:
    """A JVP rule that treats all operands but the last as constants."""

    def jvp(primals: Any, tangents: Any, problem: Any, options: Options) -> Any:
        y = bind(primitive, problem, options, *primals)
        if isinstance(tangents[-1], ad.Zero):
            return y, ad.Zero(jax.typeof(y).to_tangent_aval())
        return y, bind(primitive, problem, options, *primals[:-1], tangents[-1])

    return jvp


class Placement(NamedTuple):
    """Where a call will run."""

    shards: int  # The devices over which XLA, rather than `shard_map`, may partition it.
    devices: Sequence[Any] = ()  # The program's, as far as they are known.


def placement_of(ctx: Any) -> Placement:
    """Of a call that is being lowered."""
    return Placement(_shards(ctx), jax_internals.devices_being_lowered_for())


def _shards(ctx: Any) -> int:
    axis_context = ctx.module_context.axis_context
    if isinstance(axis_context, mlir.SPMDAxisContext):
        sizes = axis_context.mesh.shape
        return math.prod(
            size for axis, size in sizes.items() if axis not in axis_context.manual_axes
        )
    return getattr(axis_context, "num_devices", 1)


class Decision(NamedTuple):
    choice: Choice
    run: Callable[..., Sequence[jax.Array]]  # Emits the choice's operations.


def decide(problem: Problem, options: Options, placement: Placement) -> Decision:
    """How a problem runs on CUDA."""
    options = effective_options(problem, options)
    slicing = problem.slicing(placement.shards)
    choice = choose(problem, options, slicing, placement.devices)
    return Decision(choice, functools.partial(choice.run, problem, options, slicing))


def lower(ctx: Any, run: Callable[..., Sequence[jax.Array]], *operands: Any) -> Any:
    """Lowers `run`'s operations. A scope that enabled 64-bit types may have ended by now."""
    is_wide = any(aval.dtype in (jnp.float64, jnp.complex128) for aval in ctx.avals_in)
    with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        return mlir.lower_fun(run)(ctx, *operands)


def _lower_to_reference(ctx: Any, *operands: Any, problem: Problem, options: Options) -> Any:
    return lower(ctx, lambda *arrays: reference(problem, *arrays), *operands)


def _lower_for_cuda(ctx: Any, *operands: Any, problem: Problem, options: Options) -> Any:
    choice, run = decide(problem, options, placement_of(ctx))
    if choice.unsupported and options.strict:
        raise UnsupportedError(f"only the reference route accepts {problem}: {choice.reason}")
    if choice.route != "reference":
        return lower(ctx, run, *operands)
    # The reference is made of lax's operations, which install() must not take back.
    with scopes.options(route="reference"):
        return lower(ctx, run, *operands)


def new_primitive(
    name: str, batching_rule: Callable[..., Any] = fold_into_batch, multiple_results: bool = False
) -> Primitive:
    primitive = Primitive(f"jco_{name}")
    primitive.multiple_results = multiple_results

    def abstract_eval(*operands: Any, problem: Problem, options: Options) -> Any:
        given = [(operand.shape, operand.dtype.name) for operand in operands]
        if given != [(tensor.shape, tensor.dtype) for tensor in problem.operands]:
            raise TypeError(f"{problem} got operands {given}")
        results = [
            operands[0].update(shape=tensor.shape, dtype=jnp.dtype(tensor.dtype), weak_type=False)
            for tensor in problem.results
        ]
        return results if multiple_results else results[0]

    def batch(operands: Sequence[jax.Array], axes: Axes, **params: Any) -> Any:
        return batching_rule(primitive, operands, axes, **params)

    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, _lower_to_reference)
    mlir.register_lowering(primitive, _lower_for_cuda, platform="cuda")
    return primitive
