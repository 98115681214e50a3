"""Commit bf8257b tuned and exported these layers on an H200. They still give its results."""

import collections
import dataclasses
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops.core.gpu import local_gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.pointwise.activations import after_addends, program_of
from jax_cudnn_ops.tuning import selection
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.store import Store
from jax_cudnn_ops.tuning.variants import find_variants

from support import ON_GPU, assert_close, crossed, in_float64_on_cpu, stored_layers
from support.fake_gpu import Engine, FakeGpu
from support.programs import fusing
from support.stored_fusions import ACTIVATIONS, LAYERS

pytestmark = pytest.mark.filterwarnings("error:jax_cudnn_ops")
FOLDER = Path(__file__).with_name("bf8257b")
FAMILIES = ("dense", "depthwise", "channel_norm", "row_norm")
NAMES = [f"{family}_{activation}" for activation, family in crossed(ACTIVATIONS, FAMILIES)]
NAMES += [name for name in LAYERS if not name.startswith(tuple(f"{f}_" for f in FAMILIES))]
# The host runs the earlier samples of these.
NAMES = [name for name in NAMES if ON_GPU or name not in stored_layers.LAYERS]

_WINDOWS = "ELEMENT INDEX IMAGE OUTPUT WINDOW STRIDE DILATION LOW BACKWARD"
_CONVOLUTION = f"{_WINDOWS} CHANNELS_LAST BATCH GROUPS CHANNELS FEATURES"
_DIRECT = f"{_CONVOLUTION} TILE CHUNK LANES RESIDENT ACROSS BIAS"
_TENSOR_CORE = f"{_CONVOLUTION} TILE SAMPLES ROWS WARPS STAGES RESIDENT BIAS PADDING_MODE"
_TENSOR_CORE += " INPUT_ACTIVATION INPUT_SLOPE_BITS"
_POOLING = f"{_WINDOWS} TAP REDUCTION TAPS_IN TAPS_OUT OUTER INNER HIGH ADAPTIVE COUNT_PADDING"
_POOLING += " DIVISOR SELECTS_AS_LAX NEGATED TILE"
_NORM = "ELEMENT RESULT INDEX BACKWARD ACTIVATION SLOPE_BITS LANES"
CONSTANTS = {
    "banded": f"{_CONVOLUTION} BANDS BLOCKS",
    "banded_gradient": f"{_CONVOLUTION} BANDS BLOCKS ROWS",
    "channel_sums": f"{_NORM} INNER ROWS COLUMNS RESIDENT OVER_SAMPLES",
    "direct": f"{_DIRECT} ALONG RESIDUAL DERIVATIVE ACTIVATION SLOPE_BITS",
    "direct_gradient": _DIRECT,
    "interpolation": "ELEMENT INDEX IMAGE OUTPUT TAPS INNER LANES",
    "mend": f"{_CONVOLUTION} THREADS_A_SAMPLE",
    "pooling": f"{_POOLING} LANES",
    "row_norm": f"{_NORM} LENGTH CENTERED RESIDUAL EPS_BITS SUM_COLUMNS TEAM",
    "separable_pooling": f"{_POOLING} SUMS",
    "softmax": "ELEMENT INDEX LOG BACKWARD OUTER LENGTH INNER LANES",
    "tensor_core": f"{_TENSOR_CORE} VECTORS RESULT_TILES RESIDUAL ACTIVATION SLOPE_BITS",
    "tensor_core_gradient": f"{_TENSOR_CORE} CHUNK CHANNEL_TILES FEATURE_TILES SHARERS",
}


def outdated(name):
    """How many of a layer's passes now run otherwise, and so are tuned anew."""
    family, _, activation = name.partition("_")
    if name in ("linear", "nearest"):  # Their kernel now has settings to choose among.
        return 2
    if family not in ("dense", "depthwise") or not activation:
        return 0
    # With a residual, XLA makes the cotangent, and the input gradient stays bare.
    gradients = 1 if family == "depthwise" and len(LAYERS[name].arguments()) == 5 else 2
    stores_a_value = "relu" not in activation or activation == "maximum_relu"
    return gradients + stores_a_value + (name == "dense_sigmoid")  # Its prologue was not fused.


def load(name):
    return jax.export.deserialize(bytearray((FOLDER / "programs" / f"{name}.bin").read_bytes()))


def assert_as_stored(name, actual):
    stored = list(np.load(FOLDER / "results" / f"{name}.npz").values())
    uses_tf32 = LAYERS[name].dtype == "float32" and name.startswith("dense")
    assert_close(actual, stored, "float64" if name == "int8" else "tf32" if uses_tf32 else None)


def test_the_programs_use_every_kernel_constant_activation_and_padding_mode():
    used = collections.defaultdict(lambda: collections.defaultdict(set))
    for line in "\n".join(load(name).mlir_module() for name in LAYERS).splitlines():
        if kernel := re.search(r'kernel = "(\w+)"', line):
            for constant, number in re.findall(r"\b([A-Z_]+) = (\d*)", line):
                used[kernel[1]][constant].add(int(number or 0))
    assert {name: set(each) for name, each in used.items()} == {
        name: set(constants.split()) for name, constants in CONSTANTS.items()
    }
    for kernel in ("channel_sums", "direct", "row_norm", "tensor_core"):
        assert used[kernel]["ACTIVATION"] >= set(range(1, 12))
    for kernel in ("tensor_core", "tensor_core_gradient"):
        # That release never put a sigmoid before a convolution.
        assert used[kernel]["INPUT_ACTIVATION"] == set(range(12)) - {2}
        assert used[kernel]["PADDING_MODE"] == set(range(4))


@pytest.mark.parametrize("name", NAMES)
def test_an_exported_layer(name, handlers):
    program = load(name) if ON_GPU else dataclasses.replace(load(name), platforms=("cpu",))
    before = handlers()
    actual = jax.device_get(program.call(*LAYERS[name].arguments()))
    assert handlers() > before
    assert_as_stored(name, actual)


@pytest.mark.parametrize("name", NAMES)
def test_a_layer_runs_by_its_stored_choices(name, handlers, empty_cache, monkeypatch):
    shutil.copytree(FOLDER / "cache", empty_cache)
    if not ON_GPU:
        FakeGpu(monkeypatch).engines = [Engine(10)] * 100
    gpu = dataclasses.replace(local_gpu() or selection.local_gpu(), model="NVIDIA H200")
    if (gpu.cudnn_version, gpu.architecture) != (91900, 90):
        pytest.skip("needs an NVIDIA GPU of compute capability 9.0, with cuDNN 9.19")
    layer, before = LAYERS[name], handlers()
    with (
        mock.patch.object(selection, "local_gpu", return_value=gpu),
        mock.patch.object(selection, "_select", return_value=(Choice("reference", "again"), False)),
        jco.install(),
    ):
        actual = jax.device_get(jax.jit(lambda *arrays: layer.step(*arrays))(*layer.arguments()))
    _, found, tuned, *_ = jco.cache_info()
    assert tuned == outdated(name)
    assert handlers() - before >= found
    if name == "dense_sigmoid":  # All of its passes are outdated, and now round less often.
        assert_close(actual, in_float64_on_cpu(layer.step, *layer.arguments()))
    else:
        assert found > 0 or name in ("linear", "nearest")
        assert_as_stored(name, actual)


def test_every_stored_choice_is_found_and_valid_from_a_read_only_cache(empty_cache, monkeypatch):
    shutil.copytree(FOLDER / "cache", empty_cache)
    fake, found = FakeGpu(monkeypatch), 0
    fake.engines = [Engine(10)] * 100
    gpu = dataclasses.replace(fake.gpu, model="NVIDIA H200")
    monkeypatch.setattr(Store, "write", lambda *_: None)
    for path in (FOLDER / "cache" / "v1" / "choices").iterdir():
        key, value = (json.loads(path.read_text())[part] for part in ("key", "value"))
        fields = {n: tuple(v) if isinstance(v, list) else v for n, v in key["problem"].items()}
        # A derivative is now part of the gradients' prologue, so nothing asks for that pass.
        if "groups" not in fields or fields.get("is_derivative"):
            continue
        parts = {
            n: fields.pop(n, None)
            for n in ("activation", "input_activation", "slope", "input_slope")
        }
        before, after = (
            parts[n] and program_of(ACTIVATIONS[parts[n]])
            for n in ("input_activation", "activation")
        )
        problem = fusing(
            Convolution(
                **{n: v for n, v in fields.items() if n not in ("bias", "residual", "scattered")}
            ),
            fields["bias"],
            fields["residual"],
        )
        if after:
            addends = problem.epilogue.operands if problem.epilogue else ()
            problem = dataclasses.replace(problem, epilogue=after_addends(after, *addends))
        problem = dataclasses.replace(problem, prologue=before)
        options = Options(**key["options"], cache_dir=empty_cache)
        with mock.patch.object(selection, "_select", side_effect=AssertionError(key["label"])):
            choice, _ = selection._own_choice(
                problem, find_variants(problem, options), gpu, options
            )
        assert dataclasses.asdict(choice) == value
        found += 1
    assert found == 100
