"""What the wgmma kernels take, and what cuDNN takes in their place. Both are fitted to an H200."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.routes.kernels import is_too_long_for_cudnn
from jax_cudnn_ops.pointwise.program import Extent, Pointwise

CHUNK = 64  # The channels of a product.
_LAUNCHES_US = {"forward": 8, "input_gradient": 8, "kernel_gradient": 2}
_MOST_SHARE_OF_PEAK = 0.86
# For one element. Any other primitive takes one.
_INSTRUCTIONS = {"constant": 0, "div": 4, "logistic": 4, "sin": 16, "cos": 8, "pow": 40}
_INSTRUCTIONS |= dict.fromkeys(["exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "atan"], 12)


def full_operands(program: Pointwise | None) -> int:
    return sum(port.extent == Extent.FULL for port in program.operands) if program else 0


def _instructions(program: Pointwise | None) -> int:
    if program is None:
        return 0
    tensors = sum(port.extent == Extent.FULL for port in program.operands + program.extras)
    return 3 * tensors + sum(_INSTRUCTIONS.get(s.primitive, 1) for s in program.flattened.steps)


def _overlapped(first: float, second: float) -> float:
    """Products and other work share the registers' ports, and so hide each other only in part."""
    return max(first, second) + 0.6 * min(first, second)


def item_clocks(problem: Convolution, tiling: Mapping[str, Any], groups: int, rows: int) -> float:
    """Of a forward pass or an input gradient, for one tile with so many halos of so many rows."""
    columns, sources = tiling["COLUMNS"], problem.operands[0].shape[1]
    chunks, taps, is_f32 = -(-sources // CHUNK), math.prod(problem.window), problem.uses_tf32
    row = (12 if is_f32 else 2.5) + 1.65 * _instructions(problem.prologue)
    row *= 1 + 0.14 * (columns - 192) / 64  # More sums leave the loads fewer registers.
    loads = chunks * groups * (600 + rows * row * (1 if problem.channels_last else 2.4))
    products = 3 * taps * columns * sources / CHUNK + 720 * chunks * groups
    slot: float = (18 if is_f32 else 9) if problem.channels_last else 66
    slot += 15 * bool(problem.moments) + 1.7 * _instructions(problem.epilogue)
    slot += 0 if tiling["OPERAND_STAGES"] else 30 * full_operands(problem.epilogue)
    phases = math.prod(problem.stride) if problem.kind == "input_gradient" else 1
    return _overlapped(products + phases * columns * slot * (1.5 if taps > 1 else 1), loads)


def tile_clocks(problem: Convolution, tiling: Mapping[str, Any], rows: int) -> float:
    """Of a kernel gradient, for one tile whose halo has so many rows."""
    sides = (
        (rows * tiling["CHANNEL_BLOCKS"], problem.prologue),
        (tiling["TILE"] * tiling["FEATURE_BLOCKS"], problem.output_prologue),
    )
    plain = (6 if problem.uses_tf32 else 2.2) * (1 if tiling["STAGED"] else 2.1)
    loads = sum(count * (plain + _instructions(program)) for count, program in sides)
    return 620 + _overlapped(6 * tiling["TILE"] * tiling["RUNS"], loads)


def total_us(problem: Convolution, hardware: DeviceModel, tiles_us: float) -> float:
    moving = problem.nbytes / hardware.memory_bytes_a_microsecond
    computing = 2 * problem.products / (_MOST_SHARE_OF_PEAK * hardware.flops_a_microsecond(2))
    return _LAUNCHES_US[problem.kind] + max(moving, computing, tiles_us)


def cudnn_us(problem: Convolution, hardware: DeviceModel) -> float:
    """For the bare layer, with the passes that write out its padding and transpose it."""
    bare = problem.bare
    rate = hardware.flops_a_microsecond(jnp.dtype(bare.dtype).itemsize)
    narrow, has_window = bare.group_widths[0], math.prod(bare.window) > 1
    computing = 2 * bare.products / rate * (1.9 if narrow <= CHUNK else 1.1 if has_window else 1.6)
    if is_too_long_for_cudnn(bare):
        computing *= 4
    elif bare.uses_tf32 and bare.kind == "kernel_gradient" and has_window:
        computing *= 2
    moving = bare.nbytes / hardware.memory_bytes_a_microsecond
    total = max(moving, computing)
    if not bare.channels_last:
        total += 1.5 * moving + 3 * hardware.launch_microseconds
    if bare.padding_mode:
        padding = 2 * bare.image_tensor.nbytes / hardware.copied_bytes_a_microsecond
        total += padding + hardware.launch_microseconds
    return total
