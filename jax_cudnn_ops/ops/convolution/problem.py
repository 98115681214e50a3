"""The three passes of a convolution. A filter's axes are features, a group's channels, window."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from jax_cudnn_ops.core.problem import (
    BATCH,
    CHANNELS,
    HALVES,
    Factor,
    Halo,
    Sizes,
    Slicing,
    Tensor,
    Windowed,
    spell,
    with_entry,
)

FEW_CHANNELS = 8  # cuDNN pads fewer than this to it, for the tensor cores.
NARROW_CHANNELS = 32  # Up to this many fill only half of cuDNN's narrowest fast tile.
# With fewer products than this, even cuDNN's slowest engine is quick.
_LARGE_PRODUCTS = 10**8
_TINY_PRODUCTS = 4 * 10**6
_FRACTION = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolution(Windowed):
    """Ties an image, a filter and an output. `kind` says which is computed from the other two."""

    # The operands and the result of each kind, as places in (image, filter, output).
    ROLES: ClassVar = {
        "forward": (0, 1, 2),
        "input_gradient": (2, 1, 0),
        "kernel_gradient": (0, 2, 1),
    }
    LATER_FIELDS = (
        "features_last",
        "slope",
        "padding_mode",
        "is_derivative",
        "input_activation",
        "input_slope",
    )

    features: int
    groups: int
    result_dtype: str
    precision: str = "default"
    # The epilogue of a forward convolution: activation(convolution + bias + residual). A kernel
    # gradient with `bias` also gives the bias's gradient.
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    slope: float = 0.0  # Of a leaky ReLU.
    # The result is the activation's derivative at convolution + bias, times the residual.
    is_derivative: bool = False
    # The image passes through this first. It keeps zero, so it may as well follow the padding.
    input_activation: str | None = None
    input_slope: float = 0.0
    padding_mode: str | None = None  # None for zeros.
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
    def _bias(self) -> list[Tensor]:
        return [Tensor((self.features,), self.dtype, batched=False)] * self.bias

    @property
    def operands(self) -> tuple[Tensor, ...]:
        addends = [*self._bias, *[self.output_tensor] * self.residual] * (self.kind == "forward")
        return (*self._by_role[:2], *addends)

    @property
    def results(self) -> tuple[Tensor, ...]:
        bias = self._bias * (self.kind == "kernel_gradient")
        return (self._by_role[2]._replace(dtype=self.result_dtype), *bias)

    @property
    def products(self) -> int:
        return self.output_tensor.size * math.prod(self.filter_tensor.shape[1:])

    @property
    def flops(self) -> int:
        """Products with a padding of zeros are left out."""
        if self.padding_mode:
            return 2 * self.products
        count = 2 * self.batch * self.features * (self.channels // self.groups)
        for o, s, k, d, low, i in zip(
            self.output, self.stride, self.window, self.dilation, self.low, self.image
        ):
            offsets = np.arange(k) * d - low
            first, stop = (np.clip(-((offsets - edge) // s), 0, o) for edge in (0, i))
            count *= int((stop - first).sum())
        return count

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
    def suits_tensor_cores(self) -> bool:
        narrow = self.dtype in ("float16", "bfloat16", "int8") or self.uses_tf32
        return narrow and not self.is_depthwise

    @property
    def has_epilogue(self) -> bool:
        return self.bias or self.residual or self.activation is not None

    @property
    def is_fused(self) -> bool:
        return self.has_epilogue or self.input_activation is not None

    @property
    def without_epilogue(self) -> "Convolution":
        return dataclasses.replace(
            self, bias=False, residual=False, activation=None, slope=0.0, is_derivative=False
        )

    @property
    def without_input_activation(self) -> "Convolution":
        return dataclasses.replace(self, input_activation=None, input_slope=0.0)

    @property
    def bare(self) -> "Convolution":
        return self.without_epilogue.without_input_activation

    @property
    def live_outputs(self) -> tuple[range, ...]:
        """Along each axis, the outputs whose windows do not lie wholly in a padding of zeros."""
        if self.padding_mode:
            return tuple(map(range, self.output))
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

    def axis_order(self, tensor: Tensor) -> Sizes:
        if self.features_last and not tensor.batched and len(tensor.shape) > 1:
            return (*range(2, len(tensor.shape)), 1, 0)
        return super().axis_order(tensor)

    @property
    def factors(self) -> Sequence[Sequence[Factor]]:
        # Groups are shared out whole, so they tie the channels to the features.
        features, channels = ("features", CHANNELS) if self.groups == 1 else (CHANNELS, None)
        spatial = range(2, self.rank + 2)
        output: list[Factor] = [BATCH, features, *spatial]
        tied = [BATCH, CHANNELS, *spatial], [features, channels, *[None] * self.rank], output
        first, second, result = (tied[place] for place in self.ROLES[self.kind])
        bias = [[features]] * self.bias
        if self.kind == "forward":
            return [first, second, *bias, *[output] * self.residual, result]
        return [first, second, result, *bias]

    @property
    def extends_output(self) -> bool:
        # A kernel gradient can take either halo. With the output's it shares the input gradient's
        # copy, and the image's copy need not be kept from the forward pass.
        is_cheaper = not (self.bias or self.padding_mode) and self.features <= self.channels
        return self.kind == "input_gradient" or (self.kind == "kernel_gradient" and is_cheaper)

    def halo(self, axis: int) -> Halo | None:
        halo = super().halo(axis)
        if not (halo and self.padding_mode):
            return halo
        skipped = (self.low[axis - 2] + halo.before * self.stride[axis - 2]) * self.extends_output
        return halo._replace(wraps=True, skipped=skipped)

    def shard(self, factor: Factor, count: int) -> Self | str:
        if factor == "features":
            return self._divided(count, "features")
        if factor == CHANNELS and self.groups != 1:
            return self._divided(count, "groups", "channels", "features")
        if factor == CHANNELS:
            return self._divided(count, "channels")
        if factor == BATCH or not self.padding_mode:
            return super().shard(factor, count)
        assert isinstance(factor, int)
        at = factor - 2
        is_ring = self.padding_mode == "circular" and self.low[at] >= 0
        if not (is_ring and self.image[at] % count == self.output[at] % count == 0):
            return f"its padding is {self.padding_mode}"
        part = super().shard(factor, count)
        if isinstance(part, str):
            return part
        # The halos are this axis's padding, so the share must have none left.
        image = part.image[at] + part.low[at] + max(part.overhang[at], 0)
        return dataclasses.replace(
            part, image=with_entry(part.image, at, image), low=with_entry(part.low, at, 0)
        )

    @property
    def can_stay_mapped(self) -> bool:
        return False  # lax folds the axis too.

    @property
    def rounds_parts(self) -> bool:
        """Whether, split over its batch or its outputs, it would round partial sums to 16 bits."""
        return self.kind == "kernel_gradient" and self.dtype in HALVES

    def slicing(self, devices: int) -> Slicing:
        # Between devices, lax adds rounded parts too.
        slicing = super().slicing(devices)
        return slicing._replace(pieces=1) if self.rounds_parts else slicing

    @property
    def is_tiny(self) -> bool:
        return super().is_tiny and self.products < _TINY_PRODUCTS

    def fraction(self) -> Self | None:
        if self.products < _LARGE_PRODUCTS:
            return None
        batch = -(-self.batch // _FRACTION)
        kept = -(-self.output[0] * self.batch // (batch * _FRACTION))
        dropped = min(max(self.output[0] - kept, 0), (self.image[0] - 1) // self.stride[0])
        dropped *= not self.padding_mode  # A shorter image may have too little to copy.
        if batch == self.batch and not dropped:
            return None
        return dataclasses.replace(
            self,
            batch=batch,
            output=(self.output[0] - dropped, *self.output[1:]),
            image=(self.image[0] - dropped * self.stride[0], *self.image[1:]),
        )

    def _details(self) -> list[str]:
        details = [f"{spell(self.image_tensor.shape)} -> {spell(self.output_tensor.shape)}"]
        details += self._geometry(self.high)
        notes = {
            f"padding_mode={self.padding_mode}": self.padding_mode is not None,
            f"groups={self.groups}": self.groups != 1,
            f"precision={self.precision}": self.precision != "default",
            f"into {self.result_dtype}": self.result_dtype != self.dtype,
            f"after {self.input_activation}": self.input_activation is not None,
            f"of slope {self.input_slope:g}": "leaky_relu" in str(self.input_activation),
            "+bias": self.bias,
            "+residual": self.residual and not self.is_derivative,
            f"+{self.activation}": self.activation is not None,
            f"slope={self.slope:g}": "leaky_relu" in str(self.activation),
            "derivative": self.is_derivative,
        }
        return details + [note for note, holds in notes.items() if holds]
