"""`install()`: lax's own convolutions and pooling take our routes when lowered for CUDA."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax

from jax_cudnn_ops.adoption.equations import replacement_for
from jax_cudnn_ops.adoption.replacement import Replacement
from jax_cudnn_ops.core import jax_internals
from jax_cudnn_ops.core.options import current_options
from jax_cudnn_ops.core.sharding import with_auto_axes
from jax_cudnn_ops.primitive import Decision, decide, device_count, lower
from jax_cudnn_ops.tuning.choice import Choice

_PLATFORM = "cuda"

_lock = threading.Lock()
_undo: Callable[[], None] | None = None
# Part of jit's cache key, so functions that were jitted earlier are lowered again.
_in_force = jax.make_user_context(False)


def decisions_for(replacement: Replacement, devices: int) -> list[Decision] | Choice:
    """How each of an equation's calls runs, or else the choice that leaves it to XLA."""
    if not _in_force.value:
        return Choice("reference", "install() is not in force")
    if replacement.left:
        return Choice("reference", replacement.left)
    decisions = []
    for problem in replacement.calls:
        decisions.append(decide(problem, current_options(), devices))
        if decisions[-1].choice.route == "reference":
            return decisions[-1].choice
    return decisions


def _rerouted(primitive: Any, lax_rule: jax_internals.Rule) -> jax_internals.Rule:
    def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
        replacement = replacement_for(primitive.name, ctx.avals_in, ctx.avals_out, params)
        assert replacement
        decisions = decisions_for(replacement, device_count(ctx))
        if isinstance(decisions, Choice):
            return lax_rule(ctx, *operands, **params)
        run = functools.partial(replacement.around, [decision.run for decision in decisions])
        sharding = ctx.avals_out[0].sharding
        return lower(ctx, lambda *arrays: [with_auto_axes(run, sharding, *arrays)], *operands)

    return rule


def install() -> contextlib.AbstractContextManager[Any]:
    """Routes lax's convolutions and pooling, in every thread, until `uninstall()`.

    As `with install():`, until the block ends, which leaves things as it found them. It acts when a
    function is lowered, so the block must enclose the jitted call, not lie inside it.
    """
    global _undo
    scope = contextlib.ExitStack()
    with _lock:
        if _undo is None:
            _undo = jax_internals.wrap_lax_rules(_PLATFORM, _rerouted)
            _in_force.set_global(True)
            scope.callback(uninstall)
    return scope


def uninstall() -> None:
    """Gives lax its own lowering rules back."""
    global _undo
    with _lock:
        if _undo is not None:
            _in_force.set_global(False)
            _undo()
            _undo = None
