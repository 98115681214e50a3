import dataclasses

from jax_cudnn_ops.ops.same_shape import SameShape


@dataclasses.dataclass(frozen=True, kw_only=True)
class Softmax(SameShape):
    """Its function is "softmax" or "log_softmax"."""

    @property
    def is_symmetric(self) -> bool:
        return self.function == "softmax"
