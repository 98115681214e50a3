"""Compiles a gradient's kernels in the background, while the passes before it are tuned.

Lowering meets one equation at a time, but tracing has already shown which gradients will come.
"""

import collections
import threading

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.tuning.selection import anticipate

_lock = threading.Lock()
# Few, because what is traced may never be lowered.
_expected: collections.deque[tuple[Problem, Options]] = collections.deque(maxlen=4)


def expect(problem: Problem, options: Options) -> None:
    """Only takes note: while tracing, the platform is unknown and no back end may be started."""
    with _lock:
        _expected.append((problem, options))


def compile_expected(devices: int) -> None:
    with _lock:
        taken = dict.fromkeys(_expected)
        _expected.clear()
    for problem, options in taken:
        anticipate(problem, options, devices)
