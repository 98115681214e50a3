"""Runs a program under `install()`: python -P launcher.py (script | -m module) [arguments]

It is started by its path, so JAX is not yet imported. Programs set JAX's environment variables in
their first lines, and those are read on import.
"""

import importlib
import runpy
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


class _InstallOnImport:
    """Installs once the program has imported JAX or this package, whichever it asks for first."""

    def find_spec(self, name: str, *rest: Any) -> ModuleSpec | None:
        if name not in ("jax", "jax_cudnn_ops"):
            return None
        found = (finder.find_spec(name, *rest) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, found))
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            sys.meta_path.remove(self)  # Not before: libraries look for JAX without importing it.
            execute(module)
            importlib.import_module("jax_cudnn_ops").install()

        spec.loader.exec_module = execute_and_install
        return spec


def main() -> None:
    sys.meta_path.insert(0, _InstallOnImport())
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent))
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
