"""Measures one contender on one model, in this process. run.py starts it."""

import argparse
import collections
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_cudnn_ops as jco
from jax_cudnn_ops.diagnostics.wall_clock import seconds_a_call

from benchmarks.models.steps import MODELS, Model, jax_step

_BURSTS = 7
_SECONDS_A_BURST = 0.15


def _step_ms(step: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    return 1e3 * seconds_a_call(step, wait, _BURSTS, _SECONDS_A_BURST)


def figures_of(compiled: Any, arguments: Any) -> dict[str, Any]:
    (loss, _), gradients = compiled(*arguments)
    squares = (np.square(array).sum() for array in jax.device_get(jax.tree.leaves(gradients)))
    memory = compiled.memory_analysis()
    held = (memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes)
    return {
        "loss": float(loss),
        "gradient_norm": math.sqrt(sum(squares)),
        "step_ms": _step_ms(lambda: compiled(*arguments), jax.block_until_ready),
        "step_mib": sum(held) / 2**20,
    }


def measure_jax(model: Model, contender: str) -> dict[str, Any]:
    installed = contender in ("ours", "warm")
    start = time.perf_counter()
    if installed:
        jco.install()
    installing = time.perf_counter() - start
    step, arguments = jax_step(model, jco.optimize) if contender == "optimized" else jax_step(model)
    arguments = jax.block_until_ready(jax.device_put(arguments))
    start = time.perf_counter() - installing
    jax.block_until_ready(step(*arguments))
    figures: dict[str, Any] = {"first_step_s": time.perf_counter() - start}
    if contender == "warm":
        return figures
    figures["peak_mib"] = jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**20
    figures |= figures_of(step.lower(*arguments).compile(), arguments)
    if contender != "lax":
        rows = jco.explain(step, *arguments)
        figures["routes"] = collections.Counter(
            f"{row.problem}: {row.route}, {row.reason}, {row.time_us} us" for row in rows
        )
    return figures


def measure_torch(model: Model) -> dict[str, Any]:
    """torchvision's model, channels-last under autocast."""
    # Imported here, because it takes seconds that the other contenders need not wait.
    import torch
    import torchvision

    torch.backends.cudnn.benchmark = True
    module = torchvision.models.get_model(model.torchvision_name).train(model.training)
    module = module.to("cuda", memory_format=torch.channels_last)
    x = torch.randn(model.input_shape, dtype=torch.bfloat16, device="cuda").movedim(-1, 1)

    def step_ms(network: Any) -> float:
        def step() -> None:
            with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(model.training):
                loss = (network(x).float() - 1).square().mean()
            if model.training:
                torch.autograd.grad(loss, list(module.parameters()))

        return _step_ms(step, lambda _: torch.cuda.synchronize())

    return {"eager_ms": step_ms(module), "compiled_ms": step_ms(torch.compile(module))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=("ours", "warm", "optimized", "lax", "torch"))
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    model, contender = MODELS[arguments.model], arguments.contender
    figures = measure_torch(model) if contender == "torch" else measure_jax(model, contender)
    arguments.output.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
