"""The benchmarks' definitions."""

import dataclasses
import re

import jax
import numpy as np
import pytest
import torch

import jax_cudnn_ops as jco

from benchmarks import resampling, training
from benchmarks.blocks import flax_blocks, torch_blocks
from benchmarks.blocks.blocks import load_blocks
from benchmarks.layers import jax_layers, torch_layers, workloads
from benchmarks.models.steps import MODELS, jax_step
from support import assert_close, normal


@pytest.mark.parametrize("number", range(50))
def test_the_benchmarks_three_contenders_compute_the_same(number):
    full = workloads.every_workload()[number]
    spatial = [max(span, 4) + 2 for span in full.span] or [3, 3]
    sizes = {"channels": 4, "features": 4 * bool(full.features), "groups": min(full.groups, 2)}
    workload = dataclasses.replace(full, batch=1, spatial=spatial, dtype="float64", **sizes)
    arguments, expected = (
        [
            tensor.numpy()
            for tensor in torch_layers.as_stored_in_jax(workload, tensors(workload, "cpu"))
        ]
        for tensors in (torch_layers.random_arguments, torch_layers.expected_results)
    )
    with jax.default_device(jax.devices("cpu")[0]):
        for layer in (jax_layers.our_layer, jax_layers.lax_layer):
            assert_close(jax_layers.step_of(layer(workload), workload)(*arguments), expected)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("impala", 1.09e6),
        ("nature_seeds", 1.69e6),
        ("wrn_16_4", 2.75e6),
        ("vae_decoder", 49.5e6),
        ("mobilenet_v3", 5.48e6),
        ("classic_unet", 31.0e6),
    ],
)
def test_a_model_has_the_size_that_its_description_gives(name, parameters):
    model = MODELS[name]
    _, (params, *_) = jax_step(dataclasses.replace(model, input_shape=(1, *model.input_shape[1:])))
    assert sum(a.size for a in jax.tree.leaves(params)) == pytest.approx(parameters, rel=0.01)


@pytest.mark.parametrize("full", load_blocks().values(), ids=list(load_blocks()))
def test_a_block_is_the_same_in_flax_and_pytorch(full):
    channels, rng = min(full.shape[-1], 32), np.random.default_rng(0)
    steps = tuple(
        re.sub(r" (\d+) ", lambda n: f" {min(int(n[1]), 32)} ", each) for each in full.steps
    )
    shape = (2, *[4] * full.rank, channels)
    block = dataclasses.replace(full, shape=shape, steps=steps, dtype="float64")
    inputs = [normal(rng, shape) for shape in block.input_shapes]
    module, flax = torch_blocks.Chain(block), flax_blocks.Chain(block)
    variables = jax.jit(flax.init)(jax.random.key(0), *inputs)
    layers = (m for m in module.modules() if isinstance(m, torch.nn.modules.conv._ConvNd))
    for number, layer in enumerate(layers):
        kernel = np.array(variables["params"][f"Conv_{number}"]["kernel"])
        weight = torch.tensor(np.moveaxis(kernel, (-1, -2), (0, 1)))
        bias = {} if layer.bias is None else {"bias": torch.zeros(len(weight))}
        layer.load_state_dict({"weight": weight, **bias})
    step = flax_blocks.step_of(block, jco.optimize)
    y, *_ = jax.eval_shape(step, variables, np.zeros(block.output_shape), *inputs)
    expected = module(*map(torch.tensor, inputs)).detach().numpy()
    assert y.shape == expected.shape
    apply = jax.jit(lambda *arrays: flax.apply(variables, *arrays, mutable=True)[0])
    assert_close(apply(*inputs), expected, "float32")


@pytest.mark.parametrize("full", resampling.CASES[::2], ids=lambda case: case.name)
def test_a_resampling_is_the_same_for_each_contender(full):
    spatial, size = (
        tuple(min(n, 3 + n // 64) for n in each) for each in (full.shape[2:], full.size)
    )
    case = full._replace(dtype="float32", shape=(2, 3, *spatial), size=size)
    arrays = resampling._arrays(case)
    layers = [case.ours] if case.mode == "bicubic" and not case.antialias else [case.ours, case.lax]
    expected = [each.cpu().numpy() for each in resampling._torch_step(case, arrays, "float32")()]
    for layer in layers:  # JAX's cubic is PyTorch's only with antialiasing.
        assert_close(resampling._jax_step(layer, arrays)(), expected)


def test_a_workloads_floor_follows_its_batch():
    for full in workloads.load_workloads():
        assert workloads.with_batch(full, full.batch).floor_us == full.floor_us, full.name
    pool = next(w for w in workloads.every_workload() if w.name == "resnet_max@64")
    moved_bytes = 2 * 64 * 64 * (112**2 + 56**2) * 2  # Two passes, in bf16.
    assert pool.floor_us == pytest.approx(moved_bytes / 3e6)


@pytest.mark.parametrize(
    ("scales", "share"),
    [((1, 1), 0), ((1, 2.0**-40), 2 / 8), ((2.0**-80, 2.0**-80), 1), ((1, 0), 0)],
)
def test_the_share_of_tiles_that_no_scale_fits(scales, share):
    two_samples = np.float32(scales).reshape(2, 1, 1, 1) * np.ones((32, 32, 128), "float32")
    assert training._unfit_share([two_samples]) == share
