"""Times calls that follow each other without waiting."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any


def burst(step: Callable[[], Any], wait: Callable[[Any], Any], calls: int) -> float:
    """Seconds a call."""
    start = time.perf_counter()
    for _ in range(calls):
        result = step()
    wait(result)
    return (time.perf_counter() - start) / calls


def seconds_a_call(
    step: Callable[[], Any],
    wait: Callable[[Any], Any],
    bursts: int,
    seconds_a_burst: float,
    most_calls: float = math.inf,
) -> float:
    """The median over the bursts."""
    burst(step, wait, 1)
    calls = math.ceil(min(seconds_a_burst / burst(step, wait, 1), most_calls))
    return statistics.median(burst(step, wait, calls) for _ in range(bursts))
