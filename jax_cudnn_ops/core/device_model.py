"""What the cost models know of a GPU."""

import dataclasses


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

    @property
    def _arithmetic(self) -> float:
        return self.multiprocessors * self.clock_khz / (H100.multiprocessors * H100.clock_khz)

    @property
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
        return 12e6 * self._arithmetic

    @property
    def products_a_microsecond(self) -> float:
        """The most that our kernels reach without tensor cores."""
        return 22e6 * self._arithmetic

    def flops_a_microsecond(self, itemsize: int) -> float:
        """What the tensor cores reach, with elements of so many bytes."""
        return (1600e6 / itemsize if itemsize < 8 else 60e6) * self._arithmetic

    @property
    def launch_microseconds(self) -> float:
        return 2


H100 = DeviceModel()
