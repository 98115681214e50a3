"""python -m jax_cudnn_ops info | check | cache list | cache clear"""

import argparse
import sys
from collections.abc import Sequence

from tabulate import tabulate

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.options import current_options
from jax_cudnn_ops.diagnostics.check import check
from jax_cudnn_ops.diagnostics.info import info
from jax_cudnn_ops.tuning.cache import cache_info, clear_cache, stored_choices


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
    commands.add_parser("info", help="versions, GPU and options").set_defaults(
        run=lambda: print(info())
    )
    checking = commands.add_parser(
        "check", help="test every route on this GPU, and time some layers"
    )
    checking.set_defaults(run=lambda: sys.exit(check()))
    cache = commands.add_parser("cache", help="the tuning cache").add_subparsers(required=True)
    cache.add_parser("list", help="show every stored choice").set_defaults(run=_list)
    cache.add_parser("clear", help="delete stored choices and kernels").set_defaults(run=_clear)
    parser.parse_args(arguments).run()


if __name__ == "__main__":
    main()
