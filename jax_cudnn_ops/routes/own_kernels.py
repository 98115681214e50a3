"""What the routes to our own kernels share: vector widths, index types and compiled code."""

import base64
import hashlib
import math

import jax.numpy as jnp

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import Call, extension
from jax_cudnn_ops.problem import Problem
from jax_cudnn_ops.store import Store

_WIDEST_ACCESS = 16


def widest_lanes(contiguous: int, *dtypes: str) -> int:
    """How many of `contiguous` neighbouring elements one aligned access can move."""
    return math.gcd(contiguous, _WIDEST_ACCESS // max(jnp.dtype(d).itemsize for d in dtypes))


def index_type(problem: Problem) -> str:
    # Half the range is kept free for the overshoot of the last tile and of the grid's stride.
    return "int32" if all(tensor.size < 2**30 for tensor in problem.tensors) else "int64"


def ensure_compiled(call: Call, architecture: int, options: Options) -> None:
    """Gives the extension a kernel's code from the disk cache, or compiles and stores it."""
    if call.family != "kernel":
        return
    source = extension.kernel_source(call.attributes)
    store = Store(options.cache_dir, "kernels") if options.cache_dir else None
    key = {
        "source": hashlib.sha256(source.encode()).hexdigest(),
        "architecture": architecture,
        "nvrtc": extension.nvrtc_version(),
    }
    if store and (stored := store.read(key)):
        extension.supply_kernel_code(source, architecture, base64.b64decode(stored))
        return
    code = extension.kernel_code(source, architecture)
    if store:
        store.write(key, base64.b64encode(code).decode())
