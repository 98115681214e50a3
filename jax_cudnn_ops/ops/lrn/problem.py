import dataclasses

from jax_cudnn_ops.core.problem import spell
from jax_cudnn_ops.ops.same_shape import SameShape


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lrn(SameShape):
    size: int
    alpha: float
    beta: float
    k: float
    # An even window has one channel more behind than ahead, or with this the other way round.
    leans_forward: bool = False

    @property
    def keeps_input(self) -> bool:
        return True

    def _details(self) -> list[str]:
        settings = f"size={self.size} alpha={self.alpha} beta={self.beta} k={self.k}"
        return [spell(self.shape), settings]
