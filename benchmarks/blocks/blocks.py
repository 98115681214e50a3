"""The blocks of blocks.json: chains of layers on a channels-last tensor, with f32 parameters."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Block:
    name: str
    family: str
    dtype: str
    shape: tuple[int, ...]
    # "conv 64 3 same" gives features, window and padding. "nearest" and "linear" resize by 2, and
    # "add" takes a second input.
    steps: Sequence[str]

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def output_shape(self) -> tuple[int, ...]:
        factor = 2 if {"nearest", "linear"} & set(self.steps) else 1
        return (self.shape[0], *(factor * size for size in self.shape[1:-1]), self.shape[-1])

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return [self.shape, *[self.output_shape] * ("add" in self.steps)]


def load_blocks() -> dict[str, Block]:
    rows = json.loads(Path(__file__).with_name("blocks.json").read_text())
    return {
        row["name"]: Block(**row | {"shape": tuple(row["shape"]), "steps": tuple(row["steps"])})
        for row in rows
    }
