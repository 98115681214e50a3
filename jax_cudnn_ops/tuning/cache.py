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

# Held while choosing too: two searches on one GPU would spoil each other's times.
_lock = threading.RLock()
_memory: collections.OrderedDict[tuple[Path | None, str], Choice] = collections.OrderedDict()
_counts: collections.Counter[str] = collections.Counter()


class CacheInfo(NamedTuple):
    hits: int  # Choices found in memory.
    disk_hits: int
    misses: int  # Choices that had to be made.
    entries: int  # Choices known, in memory or on disk.
    path: Path | None


def _key(problem: Problem, options: Options, gpu: Gpu, versions: Any) -> dict[str, Any]:
    return {
        "label": str(problem),
        "problem": problem.key_fields(),
        "options": {name: getattr(options, name) for name in _KEYED_OPTIONS},
        "gpu": gpu.model,
        "cudnn": gpu.cudnn_version,
        "routes": versions,
    }


def _text(key: dict[str, Any]) -> str:
    return json.dumps(key, sort_keys=True)


def remembered(
    problem: Problem,
    options: Options,
    gpu: Gpu,
    versions: Any,
    choose: Callable[[], tuple[Choice, bool]],
    validate: Callable[[Any], Choice | None],
) -> Choice:
    """The known choice, or else `choose`'s. That also says whether its choice is worth a file.

    Heuristic choices are not, and falling back to XLA is not remembered at all.
    """
    key = _key(problem, options, gpu, versions)
    place = (options.cache_dir, _text(key))
    timed = options.selection != "heuristic"
    store = Store(options.cache_dir, "choices") if options.cache_dir and timed else None
    with _lock:
        if place in _memory:
            _counts["hits"] += 1
            _memory.move_to_end(place)
            return _memory[place]
        if store and (choice := store.read(key, validate)):
            _counts["disk_hits"] += 1
        else:
            _counts["misses"] += 1
            choice, is_lasting = choose()
            if choice.route == "reference":
                return choice
            if store and is_lasting:
                store.write(key, dataclasses.asdict(choice))
        _memory[place] = choice
        if len(_memory) > _MOST_IN_MEMORY:
            _memory.popitem(last=False)
        return choice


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
