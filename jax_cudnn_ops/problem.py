"""Problems: frozen, canonical descriptions of one operation.

Tensors are always described channels-first: batch, channels, spatial axes, and for a filter
features, channels of a group, window. `channels_last` only says how they lie in memory.
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax.numpy as jnp

Sizes = tuple[int, ...]

FLOATS = ("float16", "bfloat16", "float32", "float64")
ACTIVATIONS = ("relu", "sigmoid", "tanh")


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


def _spell(sizes: Sizes) -> str:
    return "x".join(map(str, sizes)) or "()"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    kind: str
    dtype: str
    batch: int
    channels_last: bool = False
    # Visibly sharded along another axis than the batch.
    scattered: bool = False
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

    @property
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

    def _geometry(self, high: Sizes) -> list[str]:
        details = [f"window={_spell(self.window)}"]
        for name, sizes in (("stride", self.stride), ("dilation", self.dilation)):
            if any(size != 1 for size in sizes):
                details.append(f"{name}={_spell(sizes)}")
        if any(pad != 0 for pad in self.low + high):
            details.append("padding=" + "".join(f"({a},{b})" for a, b in zip(self.low, high)))
        return details


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolution(Windowed):
    """Ties an image, a filter and an output. `kind` says which is computed from the other two."""

    # The operands and the result of each kind, as places in (image, filter, output).
    ROLES: ClassVar = {
        "forward": (0, 1, 2),
        "input_gradient": (2, 1, 0),
        "kernel_gradient": (0, 2, 1),
    }

    features: int
    groups: int
    result_dtype: str
    precision: str = "default"
    # The epilogue of a forward convolution: activation(convolution + bias + residual).
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    # The filter lies in memory as window, channels, features: Flax's order, not cuDNN's.
    features_last: bool = False

    @property
    def name(self) -> str:
        return "conv"

    @property
    def filter_tensor(self) -> Tensor:
        shape = (self.features, self.channels // self.groups, *self.window)
        return Tensor(shape, self.dtype, batched=False)

    @property
    def output_tensor(self) -> Tensor:
        return Tensor((self.batch, self.features, *self.output), self.dtype)

    @property
    def _by_role(self) -> list[Tensor]:
        tied = (self.image_tensor, self.filter_tensor, self.output_tensor)
        return [tied[place] for place in self.ROLES[self.kind]]

    @property
    def operands(self) -> tuple[Tensor, ...]:
        bias = [Tensor((self.features,), self.dtype, batched=False)] * self.bias
        return (*self._by_role[:2], *bias, *[self.output_tensor] * self.residual)

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self._by_role[2]._replace(dtype=self.result_dtype),)

    @property
    def products(self) -> int:
        return self.output_tensor.size * math.prod(self.filter_tensor.shape[1:])

    @property
    def group_widths(self) -> tuple[int, int]:
        """A group's channels and features, the fewer first."""
        narrow, wide = sorted((self.channels // self.groups, self.features // self.groups))
        return narrow, wide

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.channels

    @property
    def uses_tf32(self) -> bool:
        return self.dtype == "float32" and self.precision != "highest"

    @property
    def has_epilogue(self) -> bool:
        return self.bias or self.residual or self.activation is not None

    @property
    def bare(self) -> "Convolution":
        return dataclasses.replace(self, bias=False, residual=False, activation=None)

    @property
    def live_outputs(self) -> tuple[range, ...]:
        """Along each axis, the outputs whose windows do not lie wholly in the padding."""
        axes = zip(self.output, self.stride, self.span, self.low, self.image)
        return tuple(
            range(max((low - span) // s + 1, 0), min((i - 1 + low) // s + 1, o))
            for o, s, span, low, i in axes
        )

    @property
    def is_empty(self) -> bool:
        return super().is_empty or not (self.is_symbolic or all(self.live_outputs))

    @property
    def high(self) -> Sizes:
        """The high padding: equal to the low one wherever that gives the same output."""
        axes = zip(self.low, self.overhang, self.stride)
        if self.is_symbolic:
            return self.overhang
        return tuple(
            low if least <= low < least + s else 0 if least <= 0 < least + s else least
            for low, least, s in axes
        )

    def _details(self) -> list[str]:
        details = [f"{_spell(self.image_tensor.shape)} -> {_spell(self.output_tensor.shape)}"]
        details += self._geometry(self.high)
        notes = {
            f"groups={self.groups}": self.groups != 1,
            f"precision={self.precision}": self.precision != "default",
            f"into {self.result_dtype}": self.result_dtype != self.dtype,
            "+bias": self.bias,
            "+residual": self.residual,
            f"+{self.activation}": self.activation is not None,
        }
        return details + [note for note, holds in notes.items() if holds]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pooling(Windowed):
    """Kinds: forward, argmax (forward, with each winner's tap), tangent and gradient.

    A tap is a position in the window, in row-major order. An adaptive window runs from
    floor(o * image / output) to ceil((o + 1) * image / output), and `window` is the longest.
    """

    mode: str  # "max" or "avg"; `explain` also names lax's other reductions.
    high: Sizes
    adaptive: bool = False
    count_padding: bool = True
    divisor: int | None = None
    # A maximum's derivatives find the winners from (x, y), as cuDNN must, and not from taps.
    by_value: bool = False
    # lax's winner is not PyTorch's: padding competes as -inf, and a NaN loses to what follows it.
    selects_as_lax: bool = False

    @property
    def name(self) -> str:
        return f"{'adaptive_' * self.adaptive}{self.mode}_pool"

    @property
    def output_tensor(self) -> Tensor:
        return Tensor((self.batch, self.channels, *self.output), self.dtype)

    @property
    def is_global(self) -> bool:
        return self.window == self.image and set(self.output) == {1}

    @property
    def taps_tensor(self) -> Tensor:
        taps = math.prod(self.window)
        dtype = "uint8" if taps <= 2**8 else "uint16" if taps <= 2**16 else "int32"
        return self.output_tensor._replace(dtype=dtype)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        source = self.output_tensor if self.kind == "gradient" else self.image_tensor
        if self.mode == "avg" or self.kind in ("forward", "argmax"):
            return (source,)
        winners = (self.image_tensor, self.output_tensor) if self.by_value else (self.taps_tensor,)
        return (*winners, source)

    @property
    def results(self) -> tuple[Tensor, ...]:
        if self.kind == "argmax":
            return (self.output_tensor, self.taps_tensor)
        return (self.image_tensor if self.kind == "gradient" else self.output_tensor,)

    def _details(self) -> list[str]:
        details = [f"{_spell(self.image_tensor.shape)} -> {_spell(self.output_tensor.shape)}"]
        details += [] if self.adaptive else self._geometry(self.high)
        details += [] if self.count_padding else ["padding_not_counted"]
        return details + ([f"divisor={self.divisor}"] if self.divisor else [])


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
        return [f"{_spell(self.operands[0].shape)} -> {_spell(self.results[0].shape)}"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SameShape(Problem):
    """A function whose result has its operand's shape. Kinds: forward, tangent and gradient.

    The derivatives take the forward result, then the direction; LRN's take x before both.
    """

    function: str  # An activation, "softmax", "log_softmax" or "lrn".
    sample: Sizes  # The shape after the batch.
    axis: int | None = None
    size: int = 0
    alpha: float = 0.0
    beta: float = 0.0
    k: float = 0.0
    # An even LRN window has one channel more behind than ahead, or with this the other way round.
    leans_forward: bool = False

    @property
    def name(self) -> str:
        return self.function

    @property
    def shape(self) -> Sizes:
        return (self.batch, *self.sample)

    @property
    def around_axis(self) -> tuple[int, int, int]:
        """The shape seen as (outer, the axis, inner)."""
        axis = self.axis or 0
        return math.prod(self.shape[:axis]), self.shape[axis], math.prod(self.shape[axis + 1 :])

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.results * (1 if self.kind == "forward" else 3 if self.function == "lrn" else 2)

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (Tensor(self.shape, self.dtype),)

    def _details(self) -> list[str]:
        if self.function == "lrn":
            settings = f"size={self.size} alpha={self.alpha} beta={self.beta} k={self.k}"
            return [_spell(self.shape), settings]
        return [_spell(self.shape)] + ([] if self.axis is None else [f"axis={self.axis}"])
