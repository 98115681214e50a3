"""Cache files on disk: one checksummed JSON file an entry, written by rename.

Nothing here raises for a damaged or unwritable folder: that costs time, never a result.
"""

import contextlib
import hashlib
import json
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMAT = 1
_NAME_LENGTH = 32
_NAME_PATTERN = "[0-9a-f]" * _NAME_LENGTH

_folders_warned_of: set[Path] = set()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_NAME_LENGTH]


class Store:
    """The entries of one section of a cache folder. Keys and values are JSON data."""

    def __init__(self, root: Path, section: str) -> None:
        self._root = root
        # Each format has its own folder, so releases that share a cache leave each other alone.
        self._folder = root / f"v{FORMAT}" / section

    def read(self, key: Any) -> Any | None:
        entry = self._load(self._path(key))
        return entry["value"] if entry and _digest(entry["key"]) == _digest(key) else None

    def write(self, key: Any, value: Any) -> None:
        path = self._path(key)
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        entry = {"format": FORMAT, "key": key, "value": value, "checksum": _digest([key, value])}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(entry))
            draft.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            self._warn(f"cannot be written ({error}); set cache_dir to a writable folder")

    def items(self) -> Iterator[tuple[Any, Any]]:
        for path in self._files(".json"):
            if entry := self._load(path):
                yield entry["key"], entry["value"]

    def clear(self) -> None:
        """Deletes this section's entries and abandoned drafts, and no other file."""
        for path in self._files(".json") + self._files(".*.tmp"):
            path.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        return self._folder / f"{_digest(key)}.json"

    def _files(self, suffix: str) -> list[Path]:
        try:
            return sorted(self._folder.glob(_NAME_PATTERN + suffix))
        except OSError as error:
            self._warn(f"cannot be read ({error})")
            return []

    def _load(self, path: Path) -> dict[str, Any] | None:
        try:
            entry = json.loads(path.read_bytes())
            if (entry["format"], entry["checksum"]) == (
                FORMAT,
                _digest([entry["key"], entry["value"]]),
            ):
                return entry
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError):
            pass
        self._warn(f"has an unreadable entry, {path.name}, which will be made again")
        return None

    def _warn(self, trouble: str) -> None:
        if self._root not in _folders_warned_of:
            _folders_warned_of.add(self._root)
            warnings.warn(f"jax_cudnn_ops: the cache at {self._root} {trouble}", stacklevel=2)
