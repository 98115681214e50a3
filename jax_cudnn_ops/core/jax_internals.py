"""The one place that reaches into JAX's internals."""

import contextlib
import importlib
import inspect
import math
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir

Rule = Callable[..., Any]

_WINDOW = {"window_dimensions", "window_strides", "padding"}
# The primitives that install() replaces, with every parameter whose meaning we know.
_PARAMETERS = {
    "conv_general_dilated": {
        "window_strides",
        "padding",
        "lhs_dilation",
        "rhs_dilation",
        "dimension_numbers",
        "feature_group_count",
        "batch_group_count",
        "precision",
        "preferred_element_type",
        "out_sharding",
    },
    "reduce_window_max": _WINDOW | {"base_dilation", "window_dilation"},
    "reduce_window_min": _WINDOW | {"base_dilation", "window_dilation"},
    "reduce_window_sum": _WINDOW | {"base_dilation", "window_dilation"},
    "select_and_scatter_add": _WINDOW | {"select_prim"},
}


def devices_being_lowered_for() -> Sequence[Any]:
    """The devices of the program that this thread is lowering. Empty if that cannot be told.

    JAX passes them only to primitives that then cannot be lowered for an abstract mesh.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "lower_sharding_computation":
            return tuple(frame.f_locals.get("device_assignment") or ())
    return ()


def _lowering_arguments() -> dict[str, Any]:
    code = mlir.lower_jaxpr_to_module.__code__
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame.f_locals for frame in frames if frame.f_code is code), {})


def jaxpr_being_lowered() -> Any:
    """The whole program that this thread is lowering. None if that cannot be told."""
    return _lowering_arguments().get("jaxpr")


def lower_again() -> Any:
    """A new MLIR module for the program that this thread is lowering."""
    lower: Any = mlir.lower_jaxpr_to_module
    given = _lowering_arguments()
    # By now JAX has used these up. They do not bear on shardings.
    undonated = {"donated_args": [False] * len(given["in_avals"]), "input_output_aliases": None}
    names = inspect.signature(lower).parameters.keys() - undonated.keys()
    return lower(**{name: given[name] for name in names}, **undonated).module


def _once(module_context: Any, compute: Callable[[], Any]) -> Any:
    kept = module_context.cached_primitive_lowerings
    if compute not in kept:
        kept[compute] = compute()
    return kept[compute]


def once_a_module(ctx: Any, compute: Callable[[], Any]) -> Any:
    """`compute()`, kept for as long as the module of a lowering rule's context is being made."""
    return _once(ctx.module_context, compute)


def once_a_lowering(compute: Callable[[], Any]) -> Any:
    """The same for the module that this thread is making. Nothing is kept if there is none."""
    module_context = _lowering_arguments().get("ctx")
    return _once(module_context, compute) if module_context else compute()


def scopes_of(name_stack: Any) -> list[str]:
    """Its names, without the transformations between them."""
    return [entry.name for entry in name_stack.stack if type(entry).__name__ == "Scope"]


def is_exporting(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def lowering_for_shardy() -> contextlib.AbstractContextManager[Any]:
    """Inside, shardings are written as Shardy's even if GSPMD is the partitioner in force."""
    if getattr(jax.config, "jax_use_shardy_partitioner", True):
        return contextlib.nullcontext()
    return sys.modules["jax._src.config"].use_shardy_partitioner(True)


def shardy_dialect() -> Any:
    return importlib.import_module("jaxlib.mlir.dialects.sdy")


def propagate_shardings(module: Any) -> None:
    """Gives each of a module's operations its sharding, as XLA would."""
    passes = importlib.import_module("jaxlib.mlir.passmanager").PassManager
    passes.parse("builtin.module(sdy-propagation-pipeline)").run(module)


def coordination_client() -> Any:
    """`jax.distributed`'s key-value store. None outside a job, or if JAX has moved it."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    client = getattr(state, "client", None)
    has_store = hasattr(client, "key_value_set") and hasattr(client, "key_value_try_get")
    return client if has_store else None


def is_jitting_elsewhere() -> bool:
    """Whether another thread may hold a key of jit's cache, and be making its program."""
    modules = {"jax._src.pjit", "jax._src.stages", "jax._src.traceback_util"}
    others = (top for id_, top in sys._current_frames().items() if id_ != threading.get_ident())
    frames = (frame for top in others for frame, _ in traceback.walk_stack(top))
    return any(frame.f_globals.get("__name__") in modules for frame in frames)


def _lax_primitives() -> list[Any]:
    """Found by tracing, which shows that lax still emits them, and starts no back end."""

    def sample(x: jax.Array) -> jax.Array:
        x = lax.conv(x, x, (1,), "SAME")
        for identity, combine in ((-math.inf, lax.max), (math.inf, lax.min), (0.0, lax.add)):
            x = lax.reduce_window(x, identity, combine, (1, 1, 2), (1, 1, 1), "SAME")
        return x.sum()

    traced = jax.make_jaxpr(jax.grad(sample))(jax.ShapeDtypeStruct((1, 1, 2), "float32"))
    equations = {equation.primitive.name: equation for equation in traced.jaxpr.eqns}
    for name, known in _PARAMETERS.items():
        if changed := set(equations[name].params) ^ known:
            raise TypeError(f"the parameters of {name} differ in {sorted(changed)}")
    return [equations[name].primitive for name in _PARAMETERS]


def wrap_lax_rules(platform: str, wrap: Callable[[Any, Rule], Rule]) -> Callable[[], None]:
    """Replaces each lowering rule by `wrap(primitive, rule)`, and returns what undoes it."""
    try:
        table = mlir._platform_specific_lowerings[platform]
        before = {primitive: table.get(primitive) for primitive in _lax_primitives()}
        rules = {p: (entry or mlir._lowerings[p]).rule for p, entry in before.items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise RuntimeError(
            f"install() cannot work on JAX {jax.__version__}, whose internals have moved "
            f"({error!r}). Nothing was changed, and jax_cudnn_ops.conv_general_dilated, "
            "conv_transpose and nn do not need it."
        ) from error

    for primitive, rule in rules.items():
        mlir.register_lowering(primitive, wrap(primitive, rule), platform=platform)

    def undo() -> None:
        for primitive, entry in before.items():
            if entry is None:
                del table[primitive]
            else:
                table[primitive] = entry

    return undo
