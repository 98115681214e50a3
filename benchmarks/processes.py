"""Starts a measuring module in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def measured_by(module: str, arguments: Sequence[str], caches: Path) -> Any:
    """The figures that the module writes. It finds nothing cached but what `caches` holds."""
    environment = os.environ | {
        "JAX_CUDNN_OPS_CACHE_DIR": str(caches / "choices"),
        "CUDA_CACHE_PATH": str(caches / "cuda"),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_CLIENT_MEM_FRACTION": "0.5",  # PyTorch needs the rest.
    }
    environment.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses both names at once.
    caches.mkdir(parents=True, exist_ok=True)
    output = caches / "figures.json"
    command = [sys.executable, "-m", module, *arguments]
    if subprocess.run([*command, "--output", output], env=environment).returncode:
        sys.exit(f"measuring {arguments[0]} failed")
    return json.loads(output.read_text())
