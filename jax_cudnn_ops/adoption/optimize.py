"""`optimize`: traces a function, fuses what it recognises, and runs the rest as it was."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun

from jax_cudnn_ops.adoption.fusions import Fusion, report
from jax_cudnn_ops.adoption.rewriting import rewritten
from jax_cudnn_ops.core.options import current_options

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_TRACED = object()  # In the place of a result that the jaxpr gives.


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _optimized(call: Callable[[], Result]) -> Result:
    """Arguments are closed over, so those that are not traced stay what they are."""
    outcomes = []

    def traced_leaves() -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(call())
        outcomes.append((structure, [_TRACED if _is_traced(leaf) else leaf for leaf in leaves]))
        return list(filter(_is_traced, leaves))

    jaxpr = jax.make_jaxpr(traced_leaves)()
    new, fusions = rewritten(jaxpr)
    report(fusions)
    (structure, leaves), arrays = outcomes.pop(), iter(jaxpr_as_fun(new or jaxpr)())
    return jax.tree.unflatten(
        structure, [next(arrays) if leaf is _TRACED else leaf for leaf in leaves]
    )


def _with_nnx_state(nnx: Any, function: Callable[..., Any], arguments: Any) -> Any:
    """NNX lets a trace change only modules that it has made, so it gets copies."""

    def is_stateful(value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten(arguments, is_stateful)
    modules = {place: leaf for place, leaf in enumerate(leaves) if is_stateful(leaf)}
    if not modules:
        return _optimized(lambda: function(*arguments[0], **arguments[1]))

    def call() -> Any:
        copies = nnx.clone(modules)
        before = {id(leaf): leaf for leaf in jax.tree.leaves(nnx.state(copies))}
        args, kwargs = jax.tree.unflatten(
            structure, [copies.get(*each) for each in enumerate(leaves)]
        )
        result = function(*args, **kwargs)
        changed = [
            (path, variable)
            for path, variable in nnx.to_flat_state(nnx.state(copies))
            if any(id(leaf) not in before for leaf in jax.tree.leaves(variable))
        ]
        return result, nnx.from_flat_state(changed)

    result, changed = _optimized(call)
    nnx.update(modules, changed)
    return result


def optimize(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Fuses the norms, activations, padding and upsampling between a function's convolutions.

    It also takes what `install()` takes. Put it on the forward or loss function, inside `jit` and
    `grad`. The function is traced as `jit` would trace it.
    """
    if not callable(function):
        raise TypeError(f"optimize takes a function, got {function!r}")

    @functools.wraps(function, updated=())
    def optimized(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if current_options().route == "reference":
            return function(*args, **kwargs)
        try:
            if nnx := sys.modules.get("flax.nnx"):
                return _with_nnx_state(nnx, function, (args, kwargs))
            return _optimized(lambda: function(*args, **kwargs))
        except _NEEDS_VALUES:
            report([Fusion("the whole function", "", "", "it needs its arrays' values")])
        # Outside jit this works, and inside it raises the function's own error.
        return function(*args, **kwargs)

    return optimized
