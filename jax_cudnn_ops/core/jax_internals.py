"""What we use of JAX's internals. jax_traces.py has the rest, which only `install()` needs."""

import contextlib
import functools
import importlib
import inspect
import math
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import find_top_trace
from jax.extend.linear_util import wrap_init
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


def is_differentiated(equation: Any) -> bool:
    """Whether it belongs to a derivative, or to the forward pass of one."""
    stack = equation.source_info.name_stack.stack
    return any(type(e).__name__ == "Transform" and e.name in ("jvp", "transpose") for e in stack)


def traces_around(trace: Any) -> Iterator[Any]:
    """That one first, and then outwards."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def transformations_in_force() -> set[str]:
    """The names of the traces around this thread's caller, such as "DynamicJaxprTrace" for jit."""
    return {type(trace).__name__ for trace in traces_around(find_top_trace(()))}


def is_fusing_barred() -> bool:
    """Nothing is compiled without jit, and `jet` and `sparsify` lack rules for our primitives."""
    lacking = transformations_in_force() & {"JetTrace", "SparseTrace"}
    return bool(jax.config.jax_disable_jit or lacking)


@contextlib.contextmanager
def passing_for(outer: Any) -> Iterator[weakref.ref[Any]]:
    """Inside, frameworks take the current trace for an `outer` one, and so let it change state."""
    trace: Any = find_top_trace(())
    own, trace._weakref = trace._weakref, outer._weakref
    try:
        yield own
    finally:
        trace._weakref = own


def _traced_now(thunk: Any, flags: list[bool], stores: Sequence[Any]) -> Any:
    """JAX learns from a rule's stores whether it has run, so they stay empty until it is wanted."""
    try:
        traced, values = thunk.call_wrapped(*flags), [(s, s.val) for s in stores if s]
    except Exception:  # It raises again if it is ever wanted.
        return thunk
    finally:
        for store in filter(None, stores):
            store.reset()

    def wanted(*_: bool) -> Any:
        for store, value in values:
            store.reset()
            store.store(value)
        return traced

    return wrap_init(wanted, debug_info=thunk.debug_info)


@functools.cache
def _with_prompt_rules(base: Any) -> Any:
    def prompt(method: Any, name: str, flag: bool) -> Any:
        def process(
            trace: Any, primitive: Any, body: Any, rule: Any, *more: Any, **params: Any
        ) -> Any:
            results = method(trace, primitive, body, rule, *more, **params)
            made = getattr(results[0], "parent", None) if results else None
            if made and name in made.params and not params["symbolic_zeros"]:
                flags = [flag] * (len(made.in_tracers) - made.params["num_consts"])
                made.params[name] = _traced_now(made.params[name], flags, rule.stores)
            return results

        return process

    members = {
        "__slots__": (),
        "process_custom_jvp_call": prompt(base.process_custom_jvp_call, "jvp_jaxpr_fun", False),
        "process_custom_vjp_call": prompt(base.process_custom_vjp_call, "fwd_jaxpr_thunk", True),
    }
    return type(base.__name__, (base,), members)


def trace_rules_at_once(trace: Any) -> None:
    """Has a trace that notes equations read each custom rule as it is called, as `grad` does.

    Otherwise that waits for the derivative, when what the rule closes over may have been rebound.
    """
    kind: Any = type(trace)
    trace.__class__ = _with_prompt_rules(kind)


def is_made_by(trace: weakref.ref[Any], value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value._trace is trace()


def detached(tracer: Any) -> Any:
    """The variable of a tracer whose trace has ended. It lets go of those that it came from."""
    tracer.parent = None
    return tracer.val


def stand_in_for(equation: Any) -> tuple[str, Any]:
    """The name of its primitive, and its parameters.

    Under `jax_remat3`, `jax_scan3` and `jax_custom_jvp3`, one primitive holds each of those calls.
    """
    held = equation.params.get("_prim")
    match type(held).__name__:
        case "CustomJVPTraced":
            return "custom_jvp_call", {"call_jaxpr": held.traced.jaxpr, "num_consts": 0}
        case "RematTraced" | "Scan3":
            return "held_call", held.params
    return equation.primitive.name, equation.params


def is_annotated(equation: Any) -> bool:
    """Whether the user has told XLA something about it, which a replacement would lose."""
    is_placed = getattr(equation.ctx, "compute_type", None)
    return bool(equation.ctx.xla_metadata or is_placed or equation.params.get("accuracy"))


def has_effects(equation: Any) -> bool:
    """A loop of `jax_scan3` does not declare that it writes its carry."""
    return bool(equation.effects) or type(equation.params.get("_prim")).__name__ == "Scan3"


def with_parameters(equation: Any, changed: dict[str, Any]) -> Any:
    """Changes some of those that `stand_in_for` gives."""
    if held := equation.params.get("_prim"):
        changed = {"_prim": type(held)(**held.params | changed)}
    return equation.replace(params=equation.params | changed)


def classic_checkpoint(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`jax.checkpoint`. That of `jax_remat3` cannot be transposed, as a JVP rule must be."""

    def call(*arrays: jax.Array) -> Any:
        with getattr(sys.modules["jax._src.config"], "remat3", contextlib.nullcontext)(False):
            return jax.checkpoint(function, **settings)(*arrays)

    return call


def check_for_nan(
    primitive: Any,
    name_of: Callable[[dict[str, Any]], str],
    steps_of: Callable[[dict[str, Any]], Any] = lambda params: None,
) -> None:
    """Has `checkify`'s float checks search a primitive's results, and name it by its parameters.

    Where `steps_of` gives a jaxpr, they run that instead: a fault may not reach the results.
    """

    def rule(*arguments: Any, **params: Any) -> Any:
        if (steps := steps_of(params)) is not None:
            count = len(steps.in_avals)
            (*context, error, enabled), operands = arguments[:-count], arguments[-count:]
            error, results = checkify.checkify_jaxpr(*context, steps, enabled, error, *operands)
            return error, results if primitive.multiple_results else results[0]
        named = types.SimpleNamespace(
            name=name_of(params), bind=primitive.bind, multiple_results=primitive.multiple_results
        )
        return checkify.nan_error_check(named, *arguments, **params)

    checkify = importlib.import_module("jax._src.checkify")
    checkify.error_checks[primitive] = rule


def is_exporting(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def lowering_for_shardy() -> contextlib.AbstractContextManager[Any]:
    """Inside, shardings are written as Shardy's even if GSPMD is the partitioner in force."""
    if getattr(jax.config, "jax_use_shardy_partitioner", True):
        return contextlib.nullcontext()
    return sys.modules["jax._src.config"].use_shardy_partitioner(True)


def without_constant_folding() -> contextlib.AbstractContextManager[Any]:
    """Undoes `jax.ensure_compile_time_eval`."""
    return sys.modules["jax._src.config"].eager_constant_folding(False)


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
