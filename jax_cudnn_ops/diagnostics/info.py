"""The versions, GPU and options in force."""

import dataclasses
from importlib.metadata import version

import jax
from tabulate import tabulate

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.gpu import cudnn_folders, local_gpu
from jax_cudnn_ops.core.options import current_options
from jax_cudnn_ops.tuning import agreement
from jax_cudnn_ops.tuning.cache import cache_info


def info() -> str:
    facts: dict[str, object] = {"jax_cudnn_ops": version("jax-cudnn-ops"), "jax": jax.__version__}
    if gpu := local_gpu():
        facts["GPU"] = f"{gpu.model} (sm_{gpu.architecture})"
        facts["cuDNN"] = (
            gpu.fault or f"{extension.spell_cudnn(gpu.cudnn_version)} in {cudnn_folders()[0]}"
        )
        if not gpu.fault:
            facts["NVRTC"] = ".".join(map(str, extension.nvrtc_version()))
    else:
        facts["GPU"] = "JAX sees no CUDA device, so every call takes the reference route"
    facts["jax.distributed"] = agreement.status()
    facts |= dataclasses.asdict(current_options())
    facts["cache entries"] = cache_info().entries
    return tabulate([(name, str(value)) for name, value in facts.items()], tablefmt="plain")
