"""`optimize`: traces a function, fuses what it recognises, and runs the rest as it was."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun

from jax_cudnn_ops.adoption.fusions import Fusion, report
from jax_cudnn_ops.adoption.nnx_state import call_with_copies
from jax_cudnn_ops.adoption.rewriting import rewritten
from jax_cudnn_ops.adoption.trees import flatten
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
        leaves, rebuild = flatten(call())
        outcomes.append((rebuild, [_TRACED if _is_traced(leaf) else leaf for leaf in leaves]))
        return list(filter(_is_traced, leaves))

    jaxpr = jax.make_jaxpr(traced_leaves)()
    new, fusions = rewritten(jaxpr)
    report(fusions)
    (rebuild, leaves), arrays = outcomes.pop(), iter(jaxpr_as_fun(new or jaxpr)())
    return rebuild(next(arrays) if leaf is _TRACED else leaf for leaf in leaves)


def optimize(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Fuses the norms, activations, padding and upsampling between a function's convolutions.

    It also takes what `install()` takes. Put it on the forward or loss function, inside `jit` and
    `grad`. The function is traced as `jit` would trace it.
    """
    if not callable(function):
        raise TypeError(f"optimize takes a function, got {function!r}")

    @functools.wraps(function, updated=())
    def optimized(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if current_options().route == "reference" or jax.config.jax_disable_jit:
            return function(*args, **kwargs)
        try:
            if nnx := sys.modules.get("flax.nnx"):
                return call_with_copies(nnx, _optimized, function, args, kwargs)
            return _optimized(lambda: function(*args, **kwargs))
        except _NEEDS_VALUES:
            report([Fusion("the whole function", "", "", "it needs its arrays' values")])
        # Outside jit this works, and inside it raises the function's own error.
        return function(*args, **kwargs)

    return optimized
