"""The package's exceptions."""

import contextlib
from collections.abc import Callable, Iterator

from jax_cudnn_ops._extension import BrokenLibraryError, CudnnError, OutOfMemoryError

__all__ = ["BrokenLibraryError", "CudnnError", "OutOfMemoryError", "UnsupportedError", "refusable"]


class UnsupportedError(ValueError):
    """Under `strict=True`, a call was lowered for CUDA that only the reference route accepts."""


@contextlib.contextmanager
def refusable(on_refusal: Callable[[CudnnError], None] = lambda error: None) -> Iterator[None]:
    """Ends the block if what it asks for fails. Where the machine is at fault, that is raised."""
    try:
        yield
    except (OutOfMemoryError, BrokenLibraryError):
        raise
    except CudnnError as error:
        on_refusal(error)
