"""python -m jax_cudnn_ops info | cache list | cache clear"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from importlib.metadata import version

import jax
from tabulate import tabulate

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.gpu import cudnn_folders, local_gpu
from jax_cudnn_ops.core.options import current_options
from jax_cudnn_ops.tuning.cache import cache_info, clear_cache, stored_choices


def _info() -> None:
    facts: dict[str, object] = {"jax_cudnn_ops": version("jax-cudnn-ops"), "jax": jax.__version__}
    if gpu := local_gpu():
        facts["GPU"] = f"{gpu.model} (sm_{gpu.architecture})"
        facts["cuDNN"] = (
            gpu.fault or f"{extension.spell_cudnn(gpu.cudnn_version)} in {cudnn_folders()[0]}"
        )
    else:
        facts["GPU"] = "JAX sees no CUDA device, so every call takes the reference route"
    facts |= dataclasses.asdict(current_options())
    facts["cache entries"] = cache_info().entries
    print(tabulate([(name, str(value)) for name, value in facts.items()], tablefmt="plain"))


def _list() -> None:
    rows = sorted(
        (
            key["label"],
            choice.route,
            choice.time_us,
            choice.summary,
            key["gpu"],
            extension.spell_cudnn(key["cudnn"]),
        )
        for key, choice in stored_choices()
    )
    if rows:
        print(
            tabulate(
                rows, ("problem", "route", "time (us)", "choice", "GPU", "cuDNN"), floatfmt=".1f"
            )
        )
    print(f"{len(rows)} entries in {current_options().cache_dir}")


def _clear() -> None:
    before = cache_info()
    try:
        clear_cache()
    except OSError as error:
        sys.exit(f"cannot clear {before.path}: {error}")
    print(f"removed {before.entries} entries from {before.path}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_cudnn_ops")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("info", help="versions, GPU and options").set_defaults(run=_info)
    cache = commands.add_parser("cache", help="the tuning cache").add_subparsers(required=True)
    cache.add_parser("list", help="show every stored choice").set_defaults(run=_list)
    cache.add_parser("clear", help="delete stored choices and kernels").set_defaults(run=_clear)
    parser.parse_args(arguments).run()


if __name__ == "__main__":
    main()
