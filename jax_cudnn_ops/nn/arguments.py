"""Reads a layer's arguments, and words the errors."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_ops.core.problem import Sizes

Size = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]]


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


class Arguments:
    """One call of a layer. Its errors name the function, the argument and the shapes."""

    def __init__(self, function: str, **arrays: Any) -> None:
        self._function = function
        self.arrays = {name: jnp.asarray(a) for name, a in arrays.items() if a is not None}

    def error(self, complaint: str, kind: type[Exception] = ValueError) -> Exception:
        shapes = ", ".join(f"{name} is {a.dtype}{list(a.shape)}" for name, a in self.arrays.items())
        return kind(f"nn.{self._function}: {complaint} ({shapes})")

    def require(self, holds: bool, complaint: str) -> None:
        if not holds:
            raise self.error(complaint)

    @property
    def dtype(self) -> str:
        return jnp.result_type(*self.arrays.values()).name

    def inexact_dtype(self) -> str:
        if not jnp.issubdtype(self.dtype, jnp.inexact):
            raise self.error(f"x must be floating-point or complex, not {self.dtype}", TypeError)
        return self.dtype

    def integer(self, name: str, value: Any, least: int | None = None) -> int:
        try:
            if isinstance(value, bool | np.bool_):
                raise TypeError
            number = operator.index(value)
        except TypeError:
            raise self.error(f"{name} takes static integers, got {value!r}", TypeError) from None
        self.require(
            least is None or number >= least, f"{name} must be at least {least}, got {number}"
        )
        return number

    def real(self, name: str, value: Any) -> float:
        try:
            return float(value)
        except (TypeError, ValueError):
            raise self.error(f"{name} takes a static number, got {value!r}", TypeError) from None

    def flag(self, name: str, value: Any) -> bool:
        """Text is refused, since "false" would be true."""
        if isinstance(value, str | jax.core.Tracer) or is_sequence(value):
            raise self.error(f"{name} takes a static True or False, got {value!r}", TypeError)
        return bool(value)

    def word(self, name: str, value: Any, choices: Sequence[str]) -> str:
        word = str(value).lower()
        self.require(word in choices, f"{name} must be one of {choices}, got {value!r}")
        return word

    def broadcast_residual(self, shape: Sizes) -> None:
        if "residual" in self.arrays:
            try:
                self.arrays["residual"] = jnp.broadcast_to(self.arrays["residual"], shape)
            except ValueError:
                raise self.error(f"residual must have the result's shape {list(shape)}") from None


class WindowedArguments(Arguments):
    """A call whose `x` has a batch axis, a channel axis and 1 to 3 spatial axes."""

    def __init__(self, function: str, channels_last: bool, **arrays: Any) -> None:
        super().__init__(function, **arrays)
        shape = self.arrays["x"].shape
        self.require(
            3 <= len(shape) <= 5, "x must have a batch axis, channels and 1 to 3 spatial axes"
        )
        self.channels_last = bool(channels_last)
        self.batch = shape[0]
        self.channels = shape[-1] if channels_last else shape[1]
        self.spatial: Sizes = shape[1:-1] if channels_last else shape[2:]
        self.rank = len(self.spatial)

    def require_static_image(self) -> None:
        self.require(
            all(isinstance(n, int) and n > 0 for n in self.spatial),
            "x's spatial axes must be static, and not empty",
        )

    def per_axis(self, name: str, value: Any) -> list[Any]:
        values = list(value) if is_sequence(value) else [value]
        self.require(
            len(values) in (1, self.rank),
            f"{name} needs one entry, or one for each of {self.rank} spatial axes, got {value!r}",
        )
        return values * (self.rank // len(values))

    def sizes(self, name: str, value: Any, least: int = 1) -> Sizes:
        return tuple(self.integer(name, size, least) for size in self.per_axis(name, value))

    def padding(self, value: Any) -> tuple[Sizes, Sizes]:
        """The low and the high padding."""
        pairs = [
            pads if is_sequence(pads) else (pads, pads) for pads in self.per_axis("padding", value)
        ]
        self.require(
            all(len(pair) == 2 for pair in pairs),
            f"nested padding takes (low, high) pairs, got {value!r}",
        )
        low, high = (
            tuple(self.integer("padding", pair[end], 0) for pair in pairs) for end in (0, 1)
        )
        return low, high

    def shape_of(self, channels: int, spatial: Sizes) -> Sizes:
        """An activation's shape, in the caller's layout."""
        return (
            (self.batch, *spatial, channels)
            if self.channels_last
            else (self.batch, channels, *spatial)
        )
