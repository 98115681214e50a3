"""Makes a public call one program when it runs eagerly, and inlines it under a caller's jit."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax


# A jitted function keeps every trace, program and plan while it lives, so one shared function with
# static arguments would grow with each new shape. These die when the cache drops them.
@functools.lru_cache(1024)
def staged(function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
    """`function` under jit, with `static` as its first arguments."""
    return jax.jit(functools.partial(function, *static), inline=True)
