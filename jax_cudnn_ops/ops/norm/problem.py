"""The two kinds of norm: those that sum over positions, and those that sum along a row."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from jax_cudnn_ops.core.problem import Problem, Sizes, Tensor, spell, summed_as
from jax_cudnn_ops.ops.norm.moments import pooled
from jax_cudnn_ops.pointwise.activations import words
from jax_cudnn_ops.pointwise.program import Pointwise


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norm(Problem):
    """A "tangent" takes the forward operands and then their tangents; a "gradient", a cotangent."""

    # The kernels merge these axes. A reshape outside would lose the sharding of all but the first.
    positions: Sizes
    result_dtype: str
    epilogue: Pointwise | None = None  # Its operands are like the result.

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def count(self) -> int:
        """Of the terms in a sum."""
        raise NotImplementedError

    @property
    def x(self) -> Tensor:
        return Tensor(self.shape, self.dtype)

    @property
    def y(self) -> Tensor:
        return Tensor(self.shape, self.result_dtype)

    def _details(self) -> list[str]:
        into = [f"into {self.result_dtype}"] * (self.result_dtype != self.dtype)
        return [spell(self.shape), *into, *(f"+{word}" for word in words(self.epilogue))]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChannelNorm(Norm):
    """The sums of a batch, group or instance norm, of (batch, outer, *positions, inner).

    "moments" gives means and variances. The other kinds are derivatives of
    epilogue((x - center) * scale + offset); "gradient" gives those of the scale and the offset.
    Plain JAX combines them over groups and over named axes.
    """

    outer: int
    inner: int
    over_batch: bool = False  # The sums also run over the first axis.
    # The moments are of this. Its small operands are like them.
    prologue: Pointwise | None = None
    # One channel's positions, where x is channels-first but stored with its channels last.
    plane: Sizes = ()

    @property
    def name(self) -> str:
        return "norm"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.batch, self.outer, *self.positions, self.inner)

    @property
    def length(self) -> int:
        return math.prod(self.positions)

    @property
    def sums(self) -> Tensor:
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
        return Tensor(shape, summed_as(self.dtype), batched=not self.over_batch)

    @property
    def axes(self) -> Sizes:
        return (0,) * self.over_batch + tuple(range(2, 2 + len(self.positions)))

    @property
    def count(self) -> int:
        return self.length * (self.batch if self.over_batch else 1)

    @property
    def stored_shape(self) -> Sizes:
        """As four axes, of which the first and the third are summed."""
        outer, inner = self.outer, self.inner
        if self.channels_last:
            outer, inner = 1, outer * inner
        if not self.over_batch:
            return 1, self.batch * outer, self.length, inner
        return (1, 1, self.count, inner) if outer == 1 else (self.batch, outer, self.length, inner)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        if self.kind == "moments":
            ports = self.prologue.operands if self.prologue else ()
            return (
                self.x,
                *((self.sums if p.extent else self.x)._replace(dtype=p.dtype) for p in ports),
            )
        tangents = (self.x._replace(dtype=self.sums.dtype), self.sums, self.sums)
        return (self.x, *[self.sums] * 3, *(tangents if self.kind == "tangent" else [self.y]))

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self.y,) if self.kind == "tangent" else (self.sums, self.sums)

    def combined(self, parts: Sequence[jax.Array]) -> list[jax.Array]:
        if parts and self.kind == "moments":
            return [moment[0] for moment in pooled(parts[0], parts[1], 0)]
        return super().combined(parts)

    def _details(self) -> list[str]:
        return [
            *super()._details(),
            *[f"after {'+'.join(words(self.prologue))}"] * bool(self.prologue),
            *["over the batch"] * self.over_batch,
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowNorm(Norm):
    """epilogue(normalised x * weight + bias), along the last axes."""

    row: Sizes
    centered: bool  # A layer norm is, and an RMS norm is not.
    eps: float
    floored: bool = False  # The variance is raised to eps, which is otherwise added to it.

    @property
    def name(self) -> str:
        return "layer_norm" if self.centered else "rms_norm"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.batch, *self.positions, *self.row)

    @property
    def length(self) -> int:
        return math.prod(self.row)

    @property
    def rows(self) -> int:
        return self.batch * math.prod(self.positions)

    @property
    def count(self) -> int:
        return self.length

    @property
    def primals(self) -> tuple[Tensor, ...]:
        weight = Tensor((self.length,), summed_as(self.dtype), batched=False)
        return (
            self.x,
            weight,
            weight,
            *[self.y] * len(self.epilogue.operands if self.epilogue else ()),
        )

    @property
    def operands(self) -> tuple[Tensor, ...]:
        more = {"forward": (), "tangent": self.primals, "gradient": (self.y,)}
        return self.primals + more[self.kind]

    @property
    def results(self) -> tuple[Tensor, ...]:
        return self.primals if self.kind == "gradient" else (self.y,)

    def _details(self) -> list[str]:
        return [*super()._details(), f"eps={self.eps:g}", *["floored"] * self.floored]
