"""NNX lets a trace change only modules that it has made. So it gets copies, which are read back."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_cudnn_ops.adoption.trees import Rebuild, flatten

_SETTINGS = bool | int | float | str | None  # What `eval()` and its like change.


def _swapped(tree: Any, swaps: dict[int, Any]) -> Any:
    """With other objects in the place of some, by identity. A tree without them stays itself."""
    leaves, rebuild = flatten(tree, lambda value: id(value) in swaps)
    is_touched = any(id(leaf) in swaps for leaf in leaves)
    return rebuild(swaps.get(id(leaf), leaf) for leaf in leaves) if is_touched else tree


def _variables(nnx: Any, modules: Any) -> dict[Any, tuple[Any, list[Any]]]:
    """By path, each variable and the arrays that it holds now."""
    return {path: (v, jax.tree.leaves(v)) for path, v in nnx.to_flat_state(nnx.state(modules))}


def _settings(nnx: Any, modules: Any) -> dict[Any, Any]:
    return {
        (path, name): value
        for path, node in nnx.iter_graph(modules)
        if isinstance(node, nnx.Pytree)
        for name, value in vars(node).items()
        if isinstance(value, _SETTINGS)
    }


def _is_stateful(nnx: Any, value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def unbound(nnx: Any, function: Callable[..., Any], args: Any) -> tuple[Callable[..., Any], Any]:
    """Makes the module of a method its first argument."""
    if _is_stateful(nnx, owner := getattr(function, "__self__", None)):
        return function.__func__, (owner, *args)  # type: ignore[attr-defined]
    return function, args


def flatten_modules(nnx: Any, tree: Any) -> tuple[list[Any], Rebuild]:
    """As `flatten`, but what modules share stays shared in the copies."""
    leaves, rebuild = flatten(tree, functools.partial(_is_stateful, nnx))
    modules = {place: leaf for place, leaf in enumerate(leaves) if _is_stateful(nnx, leaf)}
    graph, state = nnx.split(modules)
    others = [leaf for place, leaf in enumerate(leaves) if place not in modules]
    arrays, structure = jax.tree.flatten(state)

    def rebuilt(given: Iterator[Any]) -> Any:
        copies = nnx.merge(graph, jax.tree.unflatten(structure, [next(given) for _ in arrays]))
        return rebuild(copies[at] if at in modules else next(given) for at in range(len(leaves)))

    return [*arrays, *others], rebuilt


def call_with_copies(
    nnx: Any, trace: Callable[..., Any], function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """`trace(lambda: function(*args, **kwargs))`. The function may be a module, or its method."""
    is_stateful = functools.partial(_is_stateful, nnx)
    function, args = unbound(nnx, function, args)
    leaves, _ = flatten((function, args, kwargs), is_stateful)
    modules = dict(enumerate(filter(is_stateful, leaves)))
    if not modules:
        return trace(lambda: function(*args, **kwargs))
    stand_ins = {place: object() for place in modules}  # For modules that are returned.

    def call() -> Any:
        copies = nnx.clone(modules)
        swaps = {id(module): copies[place] for place, module in modules.items()}
        before, settings = _variables(nnx, copies), _settings(nnx, copies)
        named = {name: _swapped(value, swaps) for name, value in kwargs.items()}
        result = _swapped(function, swaps)(*(_swapped(value, swaps) for value in args), **named)
        changed = [
            (path, variable)
            for path, (variable, arrays) in _variables(nnx, copies).items()
            if path not in before or [*map(id, arrays)] != [*map(id, before[path][1])]
        ]
        result = _swapped(result, {id(copies[place]): stand_ins[place] for place in modules})
        return (
            result,
            nnx.from_flat_state(changed),
            _settings(nnx, copies).items() - settings.items(),
        )

    result, changed, settings = trace(call)
    nodes = dict(nnx.iter_graph(modules)) if settings else {}
    nnx.update(modules, changed)
    for (path, name), value in settings:
        setattr(nodes[path], name, value)
    return _swapped(result, {id(stand_ins[place]): modules[place] for place in modules})
