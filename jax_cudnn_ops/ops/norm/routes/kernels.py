"""The routes to the kernels in csrc/kernels/norm/."""

import math
from collections.abc import Iterator, Sequence

from jax_cudnn_ops.core.custom_call import Attributes, Call
from jax_cudnn_ops.core.gpu import Gpu, hardware_of
from jax_cudnn_ops.core.kernels import bits_of, index_type, widest_lanes
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import FLOATS
from jax_cudnn_ops.core.route import Route, first_reason
from jax_cudnn_ops.ops.norm.problem import ChannelNorm, Norm, RowNorm
from jax_cudnn_ops.pointwise.derivative import derivative_after
from jax_cudnn_ops.pointwise.encoding import encoded, fits_a_kernel
from jax_cudnn_ops.pointwise.program import Pointwise

_THREADS = 256
_MOST_COLUMNS = 32
_FEWEST_LOADS_A_THREAD = 8
_FEW_LANES = 4
_MOST_PARTS = 2**12
_MOST_VALUES_A_THREAD = 32
_BEST_PACKS_A_THREAD = 2.5


def _program(problem: Norm) -> Pointwise:
    epilogue = problem.epilogue or Pointwise()
    return (
        derivative_after(epilogue, problem.result_dtype) if problem.kind == "gradient" else epilogue
    )


def _constants(problem: Norm) -> Attributes:
    return {
        "ELEMENT": problem.dtype,
        "RESULT": problem.result_dtype,
        "INDEX": index_type(problem),
        "BACKWARD": int(problem.kind == "gradient"),
        "EPILOGUE": encoded(_program(problem)),
    }


def _refusal(problem: Norm, options: Options) -> str | None:
    return first_reason(
        {
            f"no kernel for {problem.op}": problem.kind == "tangent",
            f"no norm kernel for {problem.dtype}": problem.dtype not in FLOATS,
            "the norm kernel takes no such program": not fits_a_kernel(_program(problem)),
        }
    )


def _describe_sums(problem: ChannelNorm, options: Options, settings: Attributes) -> Call:
    constants = {"INNER": problem.stored_shape[-1], **_constants(problem)}
    prologue = {"PROLOGUE": encoded(problem.prologue)} if problem.prologue else {}
    return Call("kernel", {"kernel": "channel_sums", **constants, **prologue})


def _columns(packs: int) -> int:
    """A whole row, or else a run of whole sectors that leaves the fewest threads idle."""
    if packs <= _MOST_COLUMNS:
        return packs
    widths = range(_MOST_COLUMNS, _MOST_COLUMNS // 2 - 1, -4)
    return max(widths, key=lambda width: _THREADS // width / math.ceil(packs / width))


def _sums_in_parts(problem: ChannelNorm, lanes: int, gpu: Gpu | None) -> Iterator[Attributes]:
    """One kernel, with the summed axes in more or fewer parts."""
    samples, outer, length, inner = problem.stored_shape
    packs, loads = (
        (1, samples * length // lanes) if inner == 1 else (inner // lanes, samples * length)
    )
    columns = _columns(packs)
    tiles = math.ceil(packs / columns)
    rows = min(_THREADS // columns, 2 ** (max(loads // _FEWEST_LOADS_A_THREAD, 1).bit_length() - 1))
    blocks = outer * tiles / (_THREADS // (rows * columns))
    most = min(max(loads // (rows * _FEWEST_LOADS_A_THREAD), 1), _MOST_PARTS)
    is_large = problem.dtype == "float64" or (problem.kind == "gradient" and lanes > _FEW_LANES)
    resident = 2 if is_large else 4
    wave = hardware_of(gpu).multiprocessors * resident / blocks
    for parts in dict.fromkeys(min(max(int(n * wave), 1), most) for n in (1, 0.5, 3, 8)):
        yield {
            "LANES": lanes,
            "ROWS": rows,
            "COLUMNS": columns,
            "RESIDENT": resident,
            "OVER_SAMPLES": int(samples > 1),
            "scalars": [samples, outer, length, parts],
            "workspace": 3 * parts * problem.sums.nbytes * (parts > 1),
        }


def _propose_sums(problem: ChannelNorm, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    *_, length, inner = problem.stored_shape
    contiguous = length if inner == 1 else inner
    widest = widest_lanes(contiguous, problem.dtype, problem.result_dtype)
    # A gradient keeps five values a lane, so with fewer lanes more threads hide its arithmetic.
    fewer = min(widest, _FEW_LANES) if problem.kind == "gradient" else widest
    return [
        each for n in dict.fromkeys((fewer, widest)) for each in _sums_in_parts(problem, n, gpu)
    ]


def is_long(problem: RowNorm) -> bool:
    """Whether a row outgrows a block's registers."""
    return problem.length > _THREADS * _MOST_VALUES_A_THREAD


def _row_refusal(problem: RowNorm, options: Options) -> str | None:
    return "the row is too long for the kernel" if is_long(problem) else _refusal(problem, options)


def _describe_rows(problem: RowNorm, options: Options, settings: Attributes) -> Call:
    constants: Attributes = {
        "LENGTH": problem.length,
        "CENTERED": int(problem.centered),
        "FLOORED": int(problem.floored),
        "EPS_BITS": bits_of(problem.eps),
        "SUM_COLUMNS": 8,
    }
    return Call("kernel", {"kernel": "row_norm", **constants, **_constants(problem)})


def _propose_rows(problem: RowNorm, options: Options, gpu: Gpu | None) -> Sequence[Attributes]:
    """The two best sizes of team, each in more and in fewer blocks."""
    rows, is_gradient = problem.rows, problem.kind == "gradient"
    lanes = widest_lanes(problem.length, problem.dtype, problem.result_dtype)

    def packs(team: int) -> int:
        return math.ceil(problem.length / (team * lanes))

    def cost(team: int) -> float:
        idle = packs(team) * team * lanes / problem.length
        return idle + abs(math.log(packs(team) / _BEST_PACKS_A_THREAD)) / 2

    teams = [2**n for n in range(9) if packs(2**n) * lanes <= _MOST_VALUES_A_THREAD]
    # Each divides by the number of blocks that a multiprocessor may hold at once.
    grids = [n * hardware_of(gpu).multiprocessors for n in ((2, 6) if is_gradient else (12, 60))]
    a_block = 2 * problem.primals[1].nbytes * is_gradient
    most = max(options.workspace_limit // a_block, 1) if a_block else rows
    return [
        {"LANES": lanes, "TEAM": team, "scalars": [rows, blocks], "workspace": blocks * a_block}
        for team in sorted(teams, key=cost)[:2]
        for blocks in dict.fromkeys(min(n, most, -(-rows * team // _THREADS)) for n in grids)
    ]


BY_CHANNEL = Route(
    "kernel",
    _refusal,
    _describe_sums,
    _propose_sums,
    naming=("ROWS", "COLUMNS", "LANES"),
    version=2,
)
BY_ROW = Route("kernel", _row_refusal, _describe_rows, _propose_rows, naming=("TEAM",))
