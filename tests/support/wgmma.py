"""Runs a problem on the wgmma kernels, with any of their tilings."""

import dataclasses
import functools

import jax

from jax_cudnn_ops.core.device_model import DeviceModel
from jax_cudnn_ops.core.operation import reference
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Slicing
from jax_cudnn_ops.ops.convolution.routes import wgmma
from jax_cudnn_ops.tuning.choice import Choice

from support import ON_GPU, host, pick
from support.convolution_classes import any_wide
from support.programs import with_random_programs

OPTIONS = Options(route="wgmma", cache_dir=None)
# So that a block takes several tiles of a small problem.
FEW_MULTIPROCESSORS = DeviceModel(multiprocessors=3)


def tilings_of(problem, hardware=FEW_MULTIPROCESSORS):
    if problem.is_empty or wgmma.ROUTE.refusal(problem, OPTIONS):
        return []
    return [each.settings for each in wgmma.tilings(problem, hardware, OPTIONS.workspace_limit)]


def random_layer(kind, is_fused, rng):
    """A problem that the kernels take, and one of its tilings."""
    while True:
        problem = dataclasses.replace(any_wide(rng), kind=kind)
        axes = zip(problem.low, problem.overhang, problem.image)
        if all(0 <= low < size and past < size for low, past, size in axes):
            mode = pick(rng, None, None, "circular", "reflect", "replicate")
            problem = dataclasses.replace(problem, padding_mode=mode)
        problem = with_random_programs(problem, rng) if is_fused else problem
        if tilings := tilings_of(problem):
            tiling = dict(pick(rng, *tilings))
            for name in {"STAGED", "OPERAND_STAGES"} & set(tiling):
                tiling[name] *= pick(rng, 1, 1, 0)
            return problem, tiling


def random_call(kind, rng):
    problem, tiling = random_layer(kind, pick(rng, False, True), rng)
    return wgmma.ROUTE.call(problem, OPTIONS, tiling)


def on_wgmma(problem, tiling, *operands):
    choice, before = Choice("wgmma", "forced", (), tiling), len(host.slices_run)
    with host.handlers(on_gpu=ON_GPU):
        run = jax.jit(functools.partial(choice.run, problem, OPTIONS, Slicing(1)))
        results = jax.device_get(run(*operands))
    assert [call["kernel"][:5] for call in host.slices_run[before:]] == ["wgmma"]
    return results


def in_float64(problem, *operands):
    wide = dataclasses.replace(problem, dtype="float64", result_dtype="float64")
    with jax.default_device(jax.devices("cpu")[0]):
        exact = jax.jit(functools.partial(reference, wide))
        return jax.device_get(exact(*(operand.astype(float) for operand in operands)))
