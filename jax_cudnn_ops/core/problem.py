"""Problems: frozen, canonical descriptions of one operation.

Tensors are always described channels-first: batch, channels, spatial axes. `channels_last` only
says how they lie in memory.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

Sizes = tuple[int, ...]
# As in Shardy, the axes of several tensors that are sharded alike. An int is an axis of the image.
Factor = int | str | None
BATCH, CHANNELS = 0, 1

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INDEX_LIMIT = 2**31
_TINY_BYTES = 2**18
_MOST_PIECES = 2**16  # Each is a launch.
# Of the largest magnitude: a few roundings of the result, or the accumulator's drift.
_TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2, "float32": 1e-3, "float64": 1e-10}


class Tensor(NamedTuple):
    shape: Sizes
    dtype: str
    batched: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * jnp.dtype(self.dtype).itemsize


class Distribution(NamedTuple):
    """Test data: uniform integers, which in a float type are multiplied by two to the exponent."""

    least: int
    most: int
    exponent: int = 0


class Slicing(NamedTuple):
    """A batch runs as `shards * pieces` equal slices."""

    shards: int = 1  # So that devices can share it.
    pieces: int = 1  # So that no tensor outgrows 32-bit indices.

    @property
    def slices(self) -> int:
        return self.shards * self.pieces


class Halo(NamedTuple):
    """How many positions a shard needs of its two neighbours."""

    before: int
    after: int
    wraps: bool = False  # Whether the first and the last device are neighbours.
    skipped: int = 0  # Positions of the results that come before the device's own.


def summed_as(dtype: str) -> str:
    """The type in which floats of this one are added up."""
    return dtype if dtype == "float64" else "float32"


def with_entry(sizes: Sizes, at: int, size: int) -> Sizes:
    return (*sizes[:at], size, *sizes[at + 1 :])


def spell(sizes: Sizes) -> str:
    return "x".join(map(str, sizes)) or "()"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """An operation's subclass adds its fields, and overrides the rules that do not suit it."""

    kind: str
    dtype: str
    batch: int
    channels_last: bool = False
    # Its operands' types show more than data parallelism. Lowering finds that out for itself.
    sharded_beyond_batch: bool = False
    # Each mapped axis that `vmap` has folded into a batch that may be sharded, with that batch.
    folds: tuple[Sizes, ...] = ()
    # One of several slices of a batch, so its buffers may start at any multiple of their size.
    sliced: bool = False

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def operands(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    @property
    def results(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.operands + self.results

    @property
    def op(self) -> str:
        return self.name if self.kind == "forward" else f"{self.name}_{self.kind}"

    @property
    def is_symbolic(self) -> bool:
        return not all(isinstance(size, int) for tensor in self.tensors for size in tensor.shape)

    @property
    def is_empty(self) -> bool:
        """Whether no operand's value reaches the result."""
        return any(0 in tensor.shape for tensor in self.tensors)

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def flops(self) -> int:
        """Those that count towards utilisation: a convolution's, as XLA counts them."""
        return 0

    @property
    def is_tiny(self) -> bool:
        """Whether launch overhead dominates."""
        return self.nbytes < _TINY_BYTES

    def axis_order(self, tensor: Tensor) -> Sizes:
        """The order in which a tensor's axes lie in memory."""
        axes = tuple(range(len(tensor.shape)))
        return (0, *axes[2:], 1) if self.channels_last and len(axes) > 2 else axes

    @property
    def factors(self) -> Sequence[Sequence[Factor]]:
        """For each axis of each tensor. None ties an axis to no other."""
        return [
            [axis if t.batched and (n != 1 or not axis) else None for axis, n in enumerate(t.shape)]
            for t in self.tensors
        ]

    def shard(self, factor: Factor, count: int) -> Self | str:
        """One of `count` devices' share along a factor, with its halo, or why there is none."""
        if factor == BATCH:
            return self._divided(count, "batch")
        return "our routes need that axis whole"

    def halo(self, axis: int) -> Halo | None:
        return None

    def beyond_ends(self, tensor: Tensor) -> tuple[float, float]:
        """What a sharded operand is extended with, before its first position and after its last."""
        return 0, 0

    def _divided(self, count: int, *fields: str) -> Self | str:
        sizes = {name: getattr(self, name) for name in fields}
        if uneven := [name for name, size in sizes.items() if size % count]:
            return f"that does not divide its {uneven[0]}"
        return dataclasses.replace(self, **{name: size // count for name, size in sizes.items()})

    def slicing(self, devices: int) -> Slicing:
        """How to split the batch. This rule takes the samples to be independent."""
        if self.is_symbolic or self.is_empty:
            return Slicing()
        shards = math.gcd(self.batch, devices)
        samples = self.batch // shards
        largest = max(tensor.size for tensor in self.tensors if tensor.batched) // shards
        counts = range(min(largest // INDEX_LIMIT + 1, samples), min(samples, _MOST_PIECES) + 1)
        # What stays too large is left to the routes that index in 64 bits.
        return Slicing(shards, next((n for n in counts if samples % n == 0), 1))

    def one_slice(self, slicing: Slicing) -> Self:
        if slicing.slices == 1:
            return self
        return dataclasses.replace(self, batch=self.batch // slicing.slices, sliced=True)

    def combined(self, parts: Sequence[jax.Array]) -> list[jax.Array]:
        """The results that have no batch, from each slice's along a first axis."""
        return [part.sum(axis=0) for part in parts]

    @property
    def can_stay_mapped(self) -> bool:
        """Whether its reference keeps `vmap`'s axis apart from the batch."""
        return True

    def fraction(self) -> Self | None:
        """A small part on which to try a candidate first, if a bad one could take seconds."""
        return None

    def test_data(self, tensor: Tensor) -> Distribution:
        """The values of an operand while candidates are timed."""
        return (
            Distribution(-(2**20), 2**20, -20) if tensor.dtype in FLOATS else Distribution(0, 255)
        )

    def constant_operands(self) -> dict[int, np.ndarray]:
        """By their place, those that follow from the problem. They are timed as they are."""
        return {}

    def tolerance(self, tensor: Tensor) -> float:
        """How far two right results may differ, as a share of the largest magnitude."""
        return _TOLERANCES.get(tensor.dtype, 0.0)

    def key_fields(self) -> dict[str, Any]:
        """Those that are set, so that a new field need not change any stored key."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if value and name != "folds"}

    def _details(self) -> list[str]:
        raise NotImplementedError

    @property
    def description(self) -> str:
        layout = ["channels_last"] if self.channels_last else []
        return " ".join([self.dtype, *self._details(), *layout])

    def __str__(self) -> str:
        return f"{self.op} {self.description}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Windowed(Problem):
    """Output position `o` reads image positions `o * stride - low + tap * dilation`."""

    channels: int
    image: Sizes
    output: Sizes
    window: Sizes
    stride: Sizes
    low: Sizes
    dilation: Sizes

    @property
    def rank(self) -> int:
        return len(self.image)

    @property
    def is_symbolic(self) -> bool:
        geometry = self.window + self.stride + self.low + self.dilation
        return super().is_symbolic or not all(isinstance(size, int) for size in geometry)

    @property
    def span(self) -> Sizes:
        return tuple((k - 1) * d + 1 for k, d in zip(self.window, self.dilation))

    @property
    def overhang(self) -> Sizes:
        """How far the last window passes the image's end; negative where it stops short."""
        axes = zip(self.output, self.stride, self.span, self.low, self.image)
        return tuple((o - 1) * s + span - low - i for o, s, span, low, i in axes)

    @property
    def image_tensor(self) -> Tensor:
        return Tensor((self.batch, self.channels, *self.image), self.dtype)

    @property
    def extends_output(self) -> bool:
        """Whether it is the output that gets a halo when sharded, rather than the image."""
        raise NotImplementedError

    def halo(self, axis: int) -> Halo | None:
        if axis <= CHANNELS:
            return None
        low, span, stride = self.low[axis - 2], self.span[axis - 2], self.stride[axis - 2]
        if self.extends_output:
            ends = (span - 1 - low) // stride, -(-low // stride)
        else:
            ends = low, span - stride - low
        return Halo(max(ends[0], 0), max(ends[1], 0))

    def shard(self, factor: Factor, count: int) -> Self | str:
        if not (isinstance(factor, int) and (halo := self.halo(factor))):
            return super().shard(factor, count)
        at = factor - 2
        low, stride = self.low[at], self.stride[at]
        # As XLA does with an axis that does not divide, this leaves the last device short.
        image, output = -(-self.image[at] // count), -(-self.output[at] // count)
        if image != output * stride:
            return "the devices' outputs do not line up with their inputs"
        if max(halo.before, halo.after) > (output if self.extends_output else image):
            return "its window reaches beyond the neighbouring devices"
        if self.extends_output:
            output, low = output + halo.before + halo.after, low + halo.before * stride
        else:
            image, low = image + halo.before + halo.after, low - halo.before
        return dataclasses.replace(
            self,
            image=with_entry(self.image, at, image),
            output=with_entry(self.output, at, output),
            low=with_entry(self.low, at, low),
        )

    def _geometry(self, high: Sizes) -> list[str]:
        details = [f"window={spell(self.window)}"]
        for name, sizes in (("stride", self.stride), ("dilation", self.dilation)):
            if any(size != 1 for size in sizes):
                details.append(f"{name}={spell(sizes)}")
        if any(pad != 0 for pad in self.low + high):
            details.append("padding=" + "".join(f"({a},{b})" for a, b in zip(self.low, high)))
        return details


def lift(sizes: Sequence[int], rank: int, filler: int) -> list[int]:
    """Per-axis sizes, with unit axes in front up to `rank`."""
    return [filler] * (rank - len(sizes)) + list(sizes)
