"""What every primitive shares: abstract evaluation, eager calls, lowering and batching."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_cudnn_ops.core import jax_internals
from jax_cudnn_ops.core import options as scopes
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.operation import operation_of, reference
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem, Slicing
from jax_cudnn_ops.pointwise.program import Pointwise
from jax_cudnn_ops.sharding import vmap
from jax_cudnn_ops.sharding.partition import Partition
from jax_cudnn_ops.sharding.placement import Placement, placement_of
from jax_cudnn_ops.sharding.propagation import placeholder
from jax_cudnn_ops.tuning import lookahead
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.selection import choose, effective_options, left_to_xla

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
    front = [0 if tensor.batched else None for tensor in problem.operands]
    arrays = [
        operand if axis is None else batching.bdim_at_front(operand, given, size)
        for operand, given, axis in zip(operands, axes, front)
    ]

    def folded(problem: Problem, *arrays: jax.Array) -> Any:
        whole = dataclasses.replace(problem, batch=size * problem.batch)
        joined = (a if axis is None else merged(a, 0, 0) for a, axis in zip(arrays, front))
        results = bind(primitive, whole, options, *joined)
        return jax.tree.map(lambda result: split(result, 0, size, problem.batch), results)

    def by_xla(*arrays: jax.Array) -> Any:
        run = operation_of(problem).differentiable_reference or reference
        results = jax.vmap(functools.partial(run, problem), tuple(front))(*arrays)
        results = varying_alike(*results, *arrays)[: len(results)]
        return results if primitive.multiple_results else results[0]

    batched = [array for array, axis in zip(arrays, front) if axis == 0]
    if vmap.may_be_lost(batched) and problem.can_stay_mapped:
        shape = size, problem.batch
        arrays = [a if axis is None else vmap.observed(a) for a, axis in zip(arrays, front)]
        marked = dataclasses.replace(problem, folds=(*problem.folds, shape))
        ours = functools.partial(folded, marked)
        results = jax.lax.cond(vmap.loses_sharding(shape), by_xla, ours, *arrays)
    else:
        results = folded(problem, *arrays)
    return results, jax.tree.map(lambda _: 0, results)


def linear_in_last(primitive: Primitive) -> Callable[..., Any]:
    """A JVP rule that treats all operands but the last as constants."""

    def jvp(primals: Any, tangents: Any, problem: Any, options: Options) -> Any:
        y = bind(primitive, problem, options, *primals)
        if isinstance(tangents[-1], ad.Zero):
            return y, ad.Zero(jax.typeof(y).to_tangent_aval())
        return y, bind(primitive, problem, options, *primals[:-1], tangents[-1])

    return jvp


class Decision(NamedTuple):
    choice: Choice
    run: Callable[..., Sequence[jax.Array]]  # Emits the choice's operations.
    part: Problem  # What one call on one device computes.


def decide(problem: Problem, options: Options, placement: Placement) -> Decision:
    """How a problem runs on CUDA."""
    options = effective_options(problem, options)
    whole = dataclasses.replace(problem, sharded_beyond_batch=False, folds=())
    partition: Partition | str
    run: Callable[..., Sequence[jax.Array]]
    if not is_partitioned(whole, options):
        partition = Partition(whole)
    elif any(vmap.is_lost(shape, placement) for shape in problem.folds):
        partition = "its batch is sharded under vmap"
    else:
        partition = placement.partition(whole)
    if isinstance(partition, str) and (step := operation_of(whole).unfused(whole)):
        bare = dataclasses.replace(step.problem, folds=problem.folds)
        choice, run, part = decide(bare, options, placement.of_part(whole, bare))
        return Decision(choice, functools.partial(step.around, run), part)
    if isinstance(partition, str):
        choice = Choice("reference", partition, unsupported=True)
    else:
        share = partition.problem
        slicing = share.slicing(partition.shards)
        choice = choose(share, options, slicing, placement.devices, placement.is_preview)
        if choice.route != "reference":
            run = functools.partial(choice.run, share, options, slicing)
            if partition.axes:
                reason = f"{choice.reason}, for each device's {share.description}"
                choice = dataclasses.replace(choice, reason=reason)
            return Decision(
                choice, functools.partial(partition.run, whole, run), share.one_slice(slicing)
            )
    run = functools.partial(choice.run, whole, options, Slicing())
    if placement.shards > 1 and not (whole.is_symbolic or whole.is_empty):
        run = functools.partial(_partitioned_reference, whole, run)
    return Decision(choice, run, whole)


def _partitioned_reference(
    problem: Problem, otherwise: Callable[..., Sequence[jax.Array]], *operands: jax.Array
) -> Sequence[jax.Array]:
    return operation_of(problem).partitioned_reference(problem, *operands) or otherwise(*operands)


def is_partitioned(problem: Problem, options: Options) -> bool:
    """Whether its sharding matters to us. XLA partitions the reference by itself."""
    return not (problem.is_symbolic or left_to_xla(problem, options))


def lower(ctx: Any, run: Callable[..., Sequence[jax.Array]], *operands: Any) -> Any:
    """Lowers `run`'s operations. A scope that enabled 64-bit types may have ended by now."""
    is_wide = any(aval.dtype in (jnp.float64, jnp.complex128) for aval in ctx.avals_in)
    with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        return mlir.lower_fun(run)(ctx, *operands)


def _lower_to_reference(ctx: Any, *operands: Any, problem: Problem, options: Options) -> Any:
    return lower(ctx, lambda *arrays: reference(problem, *arrays), *operands)


def _lower_for_cuda(ctx: Any, *operands: Any, problem: Problem, options: Options) -> Any:
    placement = placement_of(ctx)
    if placement.is_probed and is_partitioned(problem, options):
        return lower(ctx, functools.partial(placeholder, problem, placement.mesh), *operands)
    choice, run, _ = decide(problem, options, placement)
    if choice.unsupported and options.strict and not placement.is_probed:
        raise UnsupportedError(f"only the reference route accepts {problem}: {choice.reason}")
    if choice.route != "reference":
        return lower(ctx, run, *operands)
    # The reference is made of lax's operations, which install() must not take back.
    with scopes.options(route="reference"):
        return lower(ctx, run, *operands)


def requests_for(problems: Sequence[Problem], options: Options) -> list[lookahead.Request]:
    """Those that will reach the tuner."""
    return [(p, effective_options(p, options)) for p in problems if is_partitioned(p, options)]


def _requests(equation: Any) -> list[lookahead.Request]:
    return requests_for([equation.params["problem"]], equation.params["options"])


def _fused_steps(params: dict[str, Any]) -> Any:
    """The reference's jaxpr, if the problem has a program."""
    problem = params["problem"]
    if not any(isinstance(field, Pointwise) for field in vars(problem).values()):
        return None
    operands = (jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in problem.operands)
    return jax.make_jaxpr(functools.partial(reference, problem))(*operands)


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
    lookahead.readers[primitive.name] = _requests
    jax_internals.check_for_nan(primitive, lambda params: params["problem"].op, _fused_steps)
    mlir.register_lowering(primitive, _lower_to_reference)
    mlir.register_lowering(primitive, _lower_for_cuda, platform="cuda")
    return primitive
