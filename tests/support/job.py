"""What each of two `jax.distributed` processes does, on the GPU that they share or a fake one."""

import hashlib
import json
import os
import time
from unittest import mock

import jax
import numpy as np
import pytest
from jax import P

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.diagnostics import explain
from jax_cudnn_ops.diagnostics.info import info
from jax_cudnn_ops.tuning import agreement, cache, selection

from support import ON_GPU, assert_close, cuda_text, data_parallel, fake_gpu, host


def report(**facts):
    print("report", json.dumps(facts), flush=True)


def layers(x, *kernels):
    return [nn.conv(x, w, channels_last=True) for w in kernels]


def operands(*windows, sharded=True):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))

    def abstract(shape, spec):
        sharding = jax.NamedSharding(mesh, spec) if sharded else None
        return jax.ShapeDtypeStruct(shape, "bfloat16", sharding=sharding)

    return abstract((8, 32, 32, 64), P("x")), *(abstract((64, 64, k, k), P()) for k in windows)


def stored():
    return {key["label"]: [choice.route, choice.time_us] for key, choice in cache.stored_choices()}


def agree(process):
    """Both caches hold the first layer, only one holds the second, and neither the third."""
    with mock.patch.object(agreement, "is_in_force", return_value=False):
        cuda_text(layers, *operands(*(1, 2)[: 1 + process]))
    cache._memory.clear()
    before = stored()
    if process:
        cuda_text(layers, *operands(4, sharded=False))  # The other never lowers this.
    text = cuda_text(layers, *operands(1, 2, 3))
    rows = jco.explain(layers, *operands(1, 2, 3))
    report(
        program=hashlib.sha256(text.encode()).hexdigest(),
        calls=text.count("custom_call @jax_cudnn_ops"),
        rows=[[row.route, row.time_us, row.reason] for row in rows],
        before=before,
        after=stored(),
        info=info() if ON_GPU else agreement.status(),
    )


def run_one_program():
    """NCCL refuses two processes on one GPU, so this needs the CPU's devices."""

    def place(array, sharding):
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    with host.handlers(), data_parallel.step_for("install", "auto", jax.devices()) as (step, at):
        gradients = step(*jax.tree.map(place, data_parallel.arguments(), at))[1]
        gradients = [np.asarray(gradient) for gradient in gradients]
    assert_close(gradients, data_parallel.expected()[1])
    report(slices=len(host.slices_run))


def outlive(process, victim, folder):
    """The victim dies while it tunes a problem, which the other then needs."""
    ready, dying = folder / "ready", folder / "dying"

    def wait_for(path):
        while not path.exists():
            time.sleep(0.05)

    def die(*_):
        wait_for(ready)
        dying.touch()
        os._exit(9)

    if process == victim:
        selection.fastest = die
    else:
        ready.touch()
        wait_for(dying)
    report(survived="custom_call @jax_cudnn_ops" in cuda_text(layers, *operands(5)))


def main(process, victim, folder):
    jco.configure(cache_dir=folder / f"cache {process}")
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            run_one_program()
            jco.configure(route="cudnn")
            # Each has timings that favour another engine.
            fake_gpu.FakeGpu(patch).engines[1 + process].time_us = 1 + process
            patch.setattr(explain, "_platform_of", lambda devices: "gpu")
            patch.setattr(explain, "_lowering_platform", lambda devices: "cuda")
        agree(process)
        outlive(process, victim, folder)
