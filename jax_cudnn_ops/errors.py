"""The package's exceptions."""

from jax_cudnn_ops._extension import CudnnError, OutOfMemoryError

__all__ = ["CudnnError", "OutOfMemoryError", "UnsupportedError"]


class UnsupportedError(ValueError):
    """Under `strict=True`, a call was lowered for CUDA that only the reference route accepts."""
