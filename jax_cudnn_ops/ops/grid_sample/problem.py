"""Sampling an image at the points of a grid."""

import dataclasses
from typing import Self

from jax_cudnn_ops.core.problem import (
    BATCH,
    CHANNELS,
    Factor,
    Problem,
    Sizes,
    Tensor,
    spell,
    with_entry,
)

PADDING_MODES = ("zeros", "border", "reflection")  # As points.cuh counts them.
_POINT_AXES = ("grid's first axis", "grid's second axis", "grid's third axis")


class Grid(Tensor):
    """Its channels are a point's coordinates, the width's first. They lie last in any layout."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridSample(Problem):
    """The forward pass is linear in the image, and "image_gradient" is its transpose.

    A "tangent" is linear in the grid's, and "grid_gradient" is its transpose.
    """

    channels: int
    image: Sizes
    output: Sizes
    grid_dtype: str
    mode: str  # "bilinear" or "nearest"
    padding_mode: str
    align_corners: bool

    @property
    def name(self) -> str:
        return "grid_sample"

    @property
    def x(self) -> Tensor:
        return Tensor((self.batch, self.channels, *self.image), self.dtype)

    @property
    def y(self) -> Tensor:
        return Tensor((self.batch, self.channels, *self.output), self.dtype)

    @property
    def grid(self) -> Grid:
        return Grid((self.batch, len(self.image), *self.output), self.grid_dtype)

    @property
    def _roles(self) -> tuple[str, ...]:
        """Of the operands, and last of the result."""
        return {
            "forward": ("x", "grid", "y"),
            "image_gradient": ("y", "grid", "x"),
            "tangent": ("x", "grid", "grid", "y"),
            "grid_gradient": ("x", "grid", "y", "grid"),
        }[self.kind]

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(getattr(self, role) for role in self._roles[:-1])

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (getattr(self, self._roles[-1]),)

    @property
    def depends_on_grid(self) -> bool:
        """Whether its derivative by the grid can be other than zero."""
        is_constant = set(self.image) == {1} and (
            self.align_corners or self.padding_mode != "zeros"
        )
        return self.mode != "nearest" and not is_constant

    def axis_order(self, tensor: Tensor) -> Sizes:
        is_last = self.channels_last or isinstance(tensor, Grid)
        axes = range(len(tensor.shape))
        return (0, *axes[2:], 1) if is_last else tuple(axes)

    @property
    def factors(self) -> list[list[Factor]]:
        points = _POINT_AXES[: len(self.image)]
        by_role: dict[str, list[Factor]] = {
            "x": [BATCH, CHANNELS, *[None] * len(points)],
            "y": [BATCH, CHANNELS, *points],
            "grid": [BATCH, None, *points],
        }
        return [by_role[role] for role in self._roles]

    def shard(self, factor: Factor, count: int) -> Self | str:
        if factor == CHANNELS:
            return self._divided(count, "channels")
        if factor not in _POINT_AXES:
            return super().shard(factor, count)
        at = _POINT_AXES.index(factor)
        if self.output[at] % count:
            return "that does not divide it"
        output = with_entry(self.output, at, self.output[at] // count)
        return dataclasses.replace(self, output=output)

    def _details(self) -> list[str]:
        return [
            f"{spell(self.x.shape)} -> {spell(self.y.shape)}",
            self.mode,
            f"padding_mode={self.padding_mode}",
            *["align_corners"] * self.align_corners,
            *[f"grid={self.grid_dtype}"] * (self.grid_dtype != self.dtype),
        ]
