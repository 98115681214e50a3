"""Remembers choices, in memory and on disk."""

import collections
import dataclasses
import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options, current_options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.store import SECTIONS, Store

_MOST_IN_MEMORY = 4096
_KEYED_OPTIONS = ("route", "selection", "deterministic", "allow_inexact", "workspace_limit")

Outcome = tuple[Choice, bool]  # With whether the choice is worth a file.

# Held while choosing too: two searches on one GPU would spoil each other's times.
_lock = threading.RLock()
_memory: collections.OrderedDict[tuple[Path | None, str], Outcome] = collections.OrderedDict()
_counts: collections.Counter[str] = collections.Counter()


class CacheInfo(NamedTuple):
    hits: int  # Choices found in memory.
    disk_hits: int
    misses: int  # Choices that had to be made.
    entries: int  # Choices known, in memory or on disk.
    path: Path | None


def portable_key(problem: Problem, options: Options, versions: Any) -> dict[str, Any]:
    """All that a choice depends on, but the hardware."""
    return {
        "label": str(problem),
        "problem": problem.key_fields(),
        "options": {name: getattr(options, name) for name in _KEYED_OPTIONS},
        "routes": versions,
    }


def _key(problem: Problem, options: Options, gpu: Gpu, versions: Any) -> dict[str, Any]:
    return portable_key(problem, options, versions) | {"gpu": gpu.model, "cudnn": gpu.cudnn_version}


def _text(key: dict[str, Any]) -> str:
    return json.dumps(key, sort_keys=True)


def _store(options: Options) -> Store | None:
    is_timed = options.selection != "heuristic"
    return Store(options.cache_dir, "choices") if options.cache_dir and is_timed else None


def _keep_in_memory(place: tuple[Path | None, str], outcome: Outcome) -> None:
    _memory[place] = outcome
    if len(_memory) > _MOST_IN_MEMORY:
        _memory.popitem(last=False)


def remembered(
    problem: Problem,
    options: Options,
    gpu: Gpu,
    versions: Any,
    choose: Callable[[], Outcome],
    validate: Callable[[Any], Choice | None],
) -> Outcome:
    """The known choice, or else `choose`'s.

    Heuristic choices get no file, and falling back to XLA is not remembered at all.
    """
    key, store = _key(problem, options, gpu, versions), _store(options)
    place = (options.cache_dir, _text(key))
    with _lock:
        if place in _memory:
            _counts["hits"] += 1
            _memory.move_to_end(place)
            return _memory[place]
        if store and (choice := store.read(key, validate)):
            _counts["disk_hits"] += 1
            is_lasting = True
        else:
            _counts["misses"] += 1
            choice, is_lasting = choose()
            if choice.route == "reference":
                return choice, False
            if store and is_lasting:
                store.write(key, dataclasses.asdict(choice), was_timed=True)
        _keep_in_memory(place, (choice, is_lasting))
        return choice, is_lasting


def is_known(problem: Problem, options: Options, gpu: Gpu, versions: Any) -> bool:
    key, store = _key(problem, options, gpu, versions), _store(options)
    return (options.cache_dir, _text(key)) in _memory or bool(store and store.read(key, bool))


def adopt(problem: Problem, options: Options, gpu: Gpu, versions: Any, choice: Choice) -> None:
    """Keeps the job's choice over this process's, so the next job lowers the same program."""
    key, store = _key(problem, options, gpu, versions), _store(options)
    place, value = (options.cache_dir, _text(key)), dataclasses.asdict(choice)
    with _lock:
        if place in _memory and _text(dataclasses.asdict(_memory[place][0])) == _text(value):
            return
        if store and store.read(key, _text) != _text(value):
            store.write(key, value)
        _keep_in_memory(place, (choice, True))


def stored_choices() -> Iterator[tuple[dict[str, Any], Choice]]:
    """The disk cache's keys and choices."""
    if folder := current_options().cache_dir:
        yield from Store(folder, "choices").items(lambda key, value: (key, Choice(**value)))


def cache_info() -> CacheInfo:
    """This process's look-ups so far, and what the cache in force holds."""
    folder = current_options().cache_dir
    keys = {_text(key) for key, _ in stored_choices()}
    with _lock:
        keys |= {key for owner, key in _memory if owner == folder}
        return CacheInfo(
            _counts["hits"], _counts["disk_hits"], _counts["misses"], len(keys), folder
        )


def clear_cache() -> None:
    """Forgets every choice, check and compiled kernel. Compiled programs keep their choices."""
    with _lock:
        _memory.clear()
        _counts.clear()
        if folder := current_options().cache_dir:
            for section in SECTIONS:
                Store(folder, section).clear()
