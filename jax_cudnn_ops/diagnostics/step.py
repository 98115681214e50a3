"""A user's step with its arguments, taken apart so that it can be called on other arrays."""

import functools
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jax_cudnn_ops.adoption.nnx_state import flatten_modules, unbound
from jax_cudnn_ops.adoption.trees import flatten


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSU"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def _is_array_or_number(value: Any) -> bool:
    return is_array(value) or isinstance(value, numbers.Number | np.bool_)


class Step:
    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if isinstance(function, jax.stages.Compiled):
            raise TypeError("the step is already compiled: pass the function that was lowered")
        if not callable(function):
            raise TypeError(
                f"the step must be a function, got {type(function).__name__}: "
                "pass it uncalled, and then its arguments"
            )
        # What a partial holds may be donated or updated, like any argument.
        while type(function) is functools.partial:
            args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
            function = function.func
        if nnx := sys.modules.get("flax.nnx"):
            tree = *unbound(nnx, function, args), dict(kwargs)
            self.leaves, self._rebuild = flatten_modules(nnx, tree)
        else:
            self.leaves, self._rebuild = flatten((function, args, dict(kwargs)))

    def on(self, leaves: Iterable[Any]) -> "functools.partial[Any]":
        """The call, with new containers and modules around these leaves."""
        function, args, kwargs = self._rebuild(iter(leaves))
        return functools.partial(function, *args, **kwargs)

    def _traced(self, is_traced: Callable[[Any], bool]) -> tuple[ClosedJaxpr, list[Any]]:
        def call(*tracers: jax.Array) -> list[jax.Array]:
            given = iter(tracers)
            result = self.on(next(given) if is_traced(leaf) else leaf for leaf in self.leaves)()
            return [leaf for leaf in flatten(result)[0] if isinstance(leaf, jax.core.Tracer)]

        arguments = list(filter(is_traced, self.leaves))
        return jax.make_jaxpr(call)(*arguments), arguments

    def traced(self) -> tuple[ClosedJaxpr, list[Any]]:
        """Its jaxpr, and the arguments of that. Only the step knows which numbers are static."""
        try:
            return self._traced(is_array)
        except (AttributeError, TypeError) as error:
            if all(is_array(leaf) == _is_array_or_number(leaf) for leaf in self.leaves):
                raise
            try:  # A function that is meant for `jit` may use a number as an array.
                return self._traced(_is_array_or_number)
            except Exception:
                raise error from None
