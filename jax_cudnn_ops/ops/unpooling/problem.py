import dataclasses

from jax_cudnn_ops.core.problem import Problem, Sizes, Tensor, spell


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unpooling(Problem):
    """Puts pooled values back at their indices, in an image of zeros."""

    channels: int
    image: Sizes
    output: Sizes

    @property
    def name(self) -> str:
        return "max_unpool"

    @property
    def operands(self) -> tuple[Tensor, ...]:
        pooled = (self.batch, self.channels, *self.output)
        return (Tensor(pooled, "int32"), Tensor(pooled, self.dtype))

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (Tensor((self.batch, self.channels, *self.image), self.dtype),)

    def _details(self) -> list[str]:
        return [f"{spell(self.operands[0].shape)} -> {spell(self.results[0].shape)}"]
