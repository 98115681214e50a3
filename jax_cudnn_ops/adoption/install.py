"""`install()`: lax's own convolutions and pooling take our routes when lowered for CUDA."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jax_cudnn_ops.adoption.equations import PRIMITIVES, replacement_for, replacement_of
from jax_cudnn_ops.adoption.replacement import Replacement
from jax_cudnn_ops.core import jax_internals
from jax_cudnn_ops.core.options import current_options, options
from jax_cudnn_ops.core.placement import Placement, placement_of
from jax_cudnn_ops.core.propagation import placeholder
from jax_cudnn_ops.core.sharding import with_auto_axes
from jax_cudnn_ops.primitive import Decision, decide, is_partitioned, lower, requests_for
from jax_cudnn_ops.tuning import lookahead
from jax_cudnn_ops.tuning.choice import Choice

_PLATFORM = "cuda"


class _State(NamedTuple):
    is_in_force: bool
    # A new one retires every program in jit's cache.
    generation: int


_lock = threading.Lock()
_undo: Callable[[], None] | None = None
_generations = itertools.count()
# Part of jit's cache key, so functions that were jitted earlier are lowered again.
_state = jax.make_user_context(_State(False, next(_generations)))


def decisions_for(replacement: Replacement, placement: Placement) -> list[Decision] | Choice:
    """How each of an equation's calls runs, or else the choice that leaves it to XLA."""
    if replacement.left and not (replacement.wins and replacement.wins(placement)):
        return Choice("reference", replacement.left)
    decisions = []
    for problem in replacement.calls:
        decisions.append(decide(problem, current_options(), placement))
        if decisions[-1].choice.route == "reference":
            return decisions[-1].choice
    return decisions


def decisions_if_installed(
    replacement: Replacement, placement: Placement
) -> list[Decision] | Choice:
    if not _state.value.is_in_force:
        return Choice("reference", "install() is not in force")
    return decisions_for(replacement, placement)


def _could_take(replacement: Replacement) -> bool:
    calls_are_ours = all(is_partitioned(call, current_options()) for call in replacement.calls)
    return calls_are_ours and bool(replacement.wins or not replacement.left)


def _in_probe(replacement: Replacement, mesh: Any, *arrays: jax.Array) -> jax.Array:
    sources = arrays if replacement.merges_axes else ()
    runs = [functools.partial(placeholder, c, mesh, sources=sources) for c in replacement.calls]
    return replacement.around(runs, *arrays)


def rerouted(
    primitive: Any,
    lax_rule: jax_internals.Rule,
    decide_all: Callable[..., list[Decision] | Choice] = decisions_if_installed,
) -> jax_internals.Rule:
    def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
        replacement = replacement_for(primitive, ctx.avals_in, ctx.avals_out, params)
        assert replacement
        placement, sharding = placement_of(ctx), ctx.avals_out[0].sharding

        def lowered(run: Callable[..., jax.Array]) -> Any:
            return lower(ctx, lambda *arrays: [with_auto_axes(run, sharding, *arrays)], *operands)

        if placement.is_probed:
            if not _could_take(replacement):
                return lax_rule(ctx, *operands, **params)
            result = lowered(functools.partial(_in_probe, replacement, placement.mesh))
            if not replacement.merges_axes:
                return result
            # If a sharding is lost, XLA gets the equation and passes the sharding on.
            by_lax = lax_rule(ctx.replace(tokens_out=None), *operands, **params)
            both = ctx.replace(avals_in=[*ctx.avals_out] * 2, tokens_out=None)
            return lower(both, lambda a, b: [a + b], *result, *by_lax)
        decisions = decide_all(replacement, placement)
        if not isinstance(decisions, Choice):
            return lowered(functools.partial(replacement.around, [each.run for each in decisions]))
        if not replacement.fallback or current_options().route == "reference":
            return lax_rule(ctx, *operands, **params)
        with options(route="reference"):  # It is made of lax's operations, which must stay lax's.
            return lowered(replacement.fallback)

    return rule


def requests(equation: Any) -> list[lookahead.Request]:
    """What replacing one of lax's equations will ask of the tuner."""
    replacement = replacement_of(equation)
    assert replacement
    own = current_options()
    if replacement.is_contested:
        rival = dataclasses.replace(own, route="cudnn")
        return requests_for(replacement.calls, own) + requests_for(replacement.calls, rival)
    return [] if replacement.left else requests_for(replacement.calls, own)


def _requests_if_installed(equation: Any) -> list[lookahead.Request]:
    return requests(equation) if _state.value.is_in_force else []


lookahead.readers.update(dict.fromkeys(PRIMITIVES, _requests_if_installed))


def _switch(is_in_force: bool) -> bool:
    """Says whether that was a change."""
    global _undo
    with _lock:
        before: _State = _state.get_global()
        if before.is_in_force == is_in_force:
            return False
        # What is lowered across the switch may mix both kinds of rule. It gives right results, but
        # must be cached under a key that never comes back.
        _state.set_global(_State(False, next(_generations)))
        try:
            if _undo:
                _undo()
            _undo = jax_internals.wrap_lax_rules(_PLATFORM, rerouted) if is_in_force else None
        finally:
            is_mixed = jax_internals.is_jitting_elsewhere()
            _state.set_global(
                _State(bool(_undo), next(_generations) if is_mixed else before.generation)
            )
        return True


class _Installation(contextlib.ExitStack):
    """As a decorator it ends at once, and then installs around each call."""

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.close()

        @functools.wraps(function)
        def installed(*args: Any, **kwargs: Any) -> Any:
            with install():
                return function(*args, **kwargs)

        return installed


def install() -> _Installation:
    """Routes lax's convolutions and pooling, in every thread, until `uninstall()`.

    As `with install():` or `@install()`, until the block or call ends, which leaves things as it
    found them. It acts when a function is lowered, so it must enclose the jitted call.
    """
    scope = _Installation()
    if _switch(True):
        scope.callback(uninstall)
    return scope


def uninstall() -> None:
    """Gives lax its own lowering rules back."""
    _switch(False)
