"""The command line of a benchmark that runs named cases in its own process."""

import argparse
import fnmatch
import sys
from collections.abc import Sequence
from typing import Any

import jax


def chosen_cases(description: str | None, cases: Sequence[Any]) -> list[Any]:
    """Those whose `name` the arguments match. It exits without a GPU."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("patterns", nargs="*", default=["*"], help="case names, with wildcards")
    patterns = parser.parse_args().patterns
    if jax.default_backend() != "gpu":
        sys.exit("this benchmark needs an NVIDIA GPU")
    return [case for case in cases if any(fnmatch.fnmatch(case.name, p) for p in patterns)]
