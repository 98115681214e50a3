"""Starts cuDNN, NVRTC and XLA's compiler in the background, while Python traces a first step.

Each takes a tenth of a second or more on its first use. XLA shares the first and the last with the
tuner, so a step that stays with XLA gains too. Failures are dropped: they show again at that use.
"""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.gpu import first_gpu, local_gpu
from jax_cudnn_ops.problem import Convolution
from jax_cudnn_ops.routes import cudnn_convolution
from jax_cudnn_ops.tuning.bench import start_compilers

_ANY_LAYER = Convolution(
    kind="forward",
    dtype="float16",
    result_dtype="float16",
    channels_last=True,
    batch=1,
    channels=64,
    features=64,
    groups=1,
    image=(18, 18),
    output=(16, 16),
    window=(3, 3),
    stride=(1, 1),
    low=(0, 0),
    dilation=(1, 1),
)
_begun = threading.Lock()  # Taken once, and never released.


def _load_engines() -> None:
    if (gpu := local_gpu()) and not gpu.fault:
        cudnn_convolution.ROUTE.candidates(_ANY_LAYER, Options(), gpu)


def _start_compilers() -> None:
    # A job's processes tune together in XLA, so none gets a program at a moment of its own.
    if jax.distributed.is_initialized():
        return
    if gpu := first_gpu():  # local_gpu() would wait for cuDNN.
        start_compilers(gpu)


def begin() -> None:
    """Returns at once. Only the first call of a process does anything."""
    if _begun.acquire(blocking=False):
        pool = ThreadPoolExecutor(thread_name_prefix="jax_cudnn_ops_head_start")
        with contextlib.suppress(RuntimeError):  # No thread starts once Python is exiting.
            pool.submit(_load_engines)
            pool.submit(_start_compilers)
        pool.shutdown(wait=False)
