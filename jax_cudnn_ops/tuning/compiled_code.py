"""Compiles GPU code, and keeps it on disk: our kernels', and that of cuDNN engines that compile."""

import base64
import functools
import hashlib
from concurrent.futures import Future, ThreadPoolExecutor

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import Call
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.route import Origin
from jax_cudnn_ops.tuning.store import Store

_compilers = ThreadPoolExecutor(thread_name_prefix="jax_cudnn_ops")
_in_flight: dict[str, Future[None]] = {}


def start_compiling(call: Call, gpu: Gpu) -> Future[None]:
    """Compiles one of our kernels in the background, unless that has begun already."""
    name = extension.kernel_key(call.attributes, gpu.architecture)
    if (future := _in_flight.get(name)) is None:
        future = _compilers.submit(extension.compile_kernel, call.attributes, gpu.architecture)
        _in_flight[name] = future
        future.add_done_callback(lambda _: _in_flight.pop(name, None))
    return future


def ensure_compiled(call: Call, origin: Origin, gpu: Gpu, options: Options) -> None:
    """Hands the extension a call's code from the disk cache, or compiles and stores it."""
    if not options.cache_dir or origin is Origin.PRECOMPILED:
        return
    is_kernel = origin is Origin.OWN_KERNEL
    if is_kernel:
        name = extension.kernel_key(call.attributes, gpu.architecture)
    else:
        name = extension.plan_key(call.attributes)
    store = Store(options.cache_dir, "code")
    digest = hashlib.sha256(name.encode()).hexdigest()
    key = {"digest": digest, "gpu": gpu.model, "nvrtc": extension.nvrtc_version()}
    if stored := store.read(key, functools.partial(base64.b64decode, validate=True)):
        extension.keep_code(name, stored)
        return
    if is_kernel:
        start_compiling(call, gpu).result()
    elif extension.find_code(name) is None:
        extension.plan(gpu.ordinal, call.family, call.attributes)
    if code := extension.find_code(name):
        store.write(key, base64.b64encode(code).decode())
