"""What the cost models know of a GPU."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp

from jax_cudnn_ops.core.problem import Problem


class _Products(NamedTuple):
    """A multiprocessor's peak in each clock, with sums in f32 or f64."""

    f32: int
    half: int  # On tensor cores, as is the next where there are any.
    tf32: int
    f64: int


# By compute capability. GeForce cards reach half the tensor-core rate of their generation.
_PRODUCTS = {
    0: _Products(128, 128, 128, 4),
    70: _Products(64, 512, 64, 32),
    75: _Products(64, 512, 64, 2),
    80: _Products(64, 1024, 512, 64),
    86: _Products(128, 512, 256, 2),
    90: _Products(128, 2048, 1024, 128),
    100: _Products(128, 4096, 2048, 64),
    120: _Products(128, 512, 256, 2),
}
_MOST_MMA_PRODUCTS = 2048  # Later GPUs reach their peak only by other instructions.


@dataclasses.dataclass(frozen=True)
class DeviceModel:
    """The fields come from the driver. The defaults, for lowering without a GPU, are an H100's.

    Each rate was measured on an H100, and is scaled by the peak that limits it.
    """

    multiprocessors: int = 132
    clock_khz: int = 1_980_000
    memory_clock_khz: int = 2_619_000
    memory_bus_bits: int = 5120
    shared_bytes: int = 227 * 1024  # The most that a block can have.
    l2_bytes: int = 50 * 2**20
    architecture: int = 90

    @functools.cached_property
    def _products(self) -> _Products:
        return _PRODUCTS[max(known for known in _PRODUCTS if known <= self.architecture)]

    @functools.cached_property
    def _clocks(self) -> float:
        return self.multiprocessors * self.clock_khz / (H100.multiprocessors * H100.clock_khz)

    @functools.cached_property
    def clocks_an_mma(self) -> float:
        """What one `mma.sync` takes, as a multiple of an H100's."""
        return H100._products.half / min(self._products.half, _MOST_MMA_PRODUCTS)

    @functools.cached_property
    def _bandwidth(self) -> float:
        peak, h100s = (model.memory_clock_khz * model.memory_bus_bits for model in (self, H100))
        return peak / h100s or 1.0  # The driver gives no clock for some integrated memory.

    @property
    def clocks_a_microsecond(self) -> float:
        """Under load."""
        return 1750 * self.clock_khz / H100.clock_khz

    @property
    def copied_bytes_a_microsecond(self) -> float:
        """What XLA's copies and transposes read and write."""
        return 2.5e6 * self._bandwidth

    @property
    def memory_bytes_a_microsecond(self) -> float:
        """What a well-tiled kernel reads and writes."""
        return 2.74e6 * self._bandwidth

    @property
    def l2_bytes_a_microsecond(self) -> float:
        return 12e6 * self._clocks

    def least_copy_us(self, nbytes: int) -> float:
        """What moving so many bytes takes while it is timed. Repeated, they may stay in the L2."""
        from_memory = self.copied_bytes_a_microsecond
        from_l2 = max(5.5e6 * self._clocks, from_memory)
        return nbytes / (from_l2 if nbytes <= self.l2_bytes else from_memory)

    @property
    def products_a_microsecond(self) -> float:
        """The most that our kernels reach without tensor cores."""
        return 22e6 * self._clocks * self._products.f32 / H100._products.f32

    def flops_a_microsecond(self, itemsize: int) -> float:
        """What the tensor cores reach, with elements of so many bytes."""
        unit = {4: "tf32", 8: "f64", 16: "f64"}.get(itemsize, "half")
        share = getattr(self._products, unit) / getattr(H100._products, unit)
        return (1600e6 / itemsize if itemsize < 8 else 60e6) * self._clocks * share

    def floor_us(self, problem: Problem) -> float:
        """What its bytes or its arithmetic take, whichever is longer."""
        rate = self.flops_a_microsecond(jnp.dtype(problem.dtype).itemsize)
        return max(problem.nbytes / self.memory_bytes_a_microsecond, problem.flops / rate)

    @property
    def launch_microseconds(self) -> float:
        return 2


H100 = DeviceModel()
H200 = DeviceModel(memory_clock_khz=3_201_000, memory_bus_bits=6016)
