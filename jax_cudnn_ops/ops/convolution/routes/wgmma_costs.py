"""What the wgmma kernels take, and what cuDNN takes in their place. Both are fitted to an H200."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.pointwise.program import Extent, Pointwise

CHUNK = 64  # The channels of a product.
_LAUNCHES_US = 8
_SHARE_NOT_HIDDEN = 0.25  # Of the loads or the products, whichever take less.
# For one element. Any other primitive takes one.
_INSTRUCTIONS = {"constant": 0, "div": 4, "logistic": 4, "sin": 30, "cos": 30, "pow": 40}
_INSTRUCTIONS |= dict.fromkeys(["exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "atan"], 12)


def _instructions(program: Pointwise | None) -> int:
    if program is None:
        return 0
    tensors = sum(port.extent == Extent.FULL for port in program.operands + program.extras)
    return 3 * tensors + sum(_INSTRUCTIONS.get(s.primitive, 1) for s in program.flattened.steps)


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _SHARE_NOT_HIDDEN * min(first, second)


def item_clocks(problem: Convolution, tiling: Mapping[str, Any], groups: int, rows: int) -> float:
    """Of a forward pass or an input gradient, for one tile with so many halos of so many rows."""
    columns, chunks = tiling["COLUMNS"], -(-problem.operands[0].shape[1] // CHUNK)
    is_copied = problem.dtype != "float32" and problem.channels_last and not problem.prologue
    # More sums leave the loads fewer registers.
    row = (4 if is_copied else 9 + 0.7 * _instructions(problem.prologue)) * (columns + 256) / 448
    loads = groups * (1000 + rows * row * (1 if problem.channels_last else 2))
    products = math.prod(problem.window) * 4.3 * columns + 500 * groups
    phases = math.prod(problem.stride) if problem.kind == "input_gradient" else 1
    slot = (14 if problem.channels_last else 50) + 10 * bool(problem.moments)
    slot += (1.2 if columns < 256 else 2) * _instructions(problem.epilogue)
    if problem.epilogue and not tiling["OPERAND_STAGES"]:
        slot += 30 * sum(port.extent == Extent.FULL for port in problem.epilogue.operands)
    epilogue = phases * columns * slot
    # Each warpgroup's epilogue runs beside the other's last halo.
    unhidden = max(epilogue - products / groups / 2, epilogue / 4)
    return _overlapped(chunks * products + unhidden, chunks * loads)


def tile_clocks(problem: Convolution, tiling: Mapping[str, Any], rows: int) -> float:
    """Of a kernel gradient, for one tile whose halo has so many rows."""
    sides = (
        (rows * tiling["CHANNEL_BLOCKS"], problem.prologue),
        (tiling["TILE"] * tiling["FEATURE_BLOCKS"], problem.output_prologue),
    )
    plain = (5.5 if problem.dtype == "float32" else 4) * (1 if tiling["STAGED"] else 2.2)
    loads = sum(count * (plain + 0.6 * _instructions(program)) for count, program in sides)
    products = 6 * tiling["TILE"] * tiling["RUNS"]
    return 700 + max(products, loads) + 0.5 * min(products, loads)


def total_us(problem: Convolution, hardware: DeviceModel, tiles_us: float) -> float:
    moving = problem.nbytes / hardware.memory_bytes_a_microsecond
    return _LAUNCHES_US + max(moving, tiles_us)


def cudnn_us(problem: Convolution, hardware: DeviceModel) -> float:
    """For the bare layer."""
    bare = problem.bare
    rate = hardware.flops_a_microsecond(jnp.dtype(bare.dtype).itemsize)
    narrow, has_window = bare.group_widths[0], math.prod(bare.window) > 1
    computing = bare.flops / rate * (1.9 if narrow <= CHUNK else 1.1 if has_window else 1.6)
    if bare.uses_tf32 and bare.kind == "kernel_gradient" and has_window:
        computing *= 2
    moving = bare.nbytes / hardware.memory_bytes_a_microsecond
    # It transposes what is channels-first.
    return max(moving, computing) + (0 if bare.channels_last else 1.5 * moving)
