"""The C++ handlers' checks and stages: on a GPU, or else on mocks of its libraries."""

import re
from pathlib import Path

import numpy as np
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.custom_call import handler_accepts

from support import ON_GPU, assert_call_fits
from support.forcing import SOME_GPU, every_candidate
from support.hand_made_calls import SPOILED_BUFFERS, sound_calls
from support.processes import only_on_mocks, with_handlers
from support.random_problems import FAMILIES, problems_in, random_case

CALLS = ["convolution", "cudnn pooling", "cudnn softmax", "lrn", "activation", "pooling", "softmax"]
CALLS += ["direct", "direct_gradient", "banded", "banded_gradient", "mend"]
CALLS += ["tensor_core", "tensor_core_gradient", "row_norm", "channel_sums", "interpolation"]
CALLS += ["grid_sample", "grid_sample_image_gradient"]


@pytest.fixture(scope="module")
def outcomes():
    """For each call and way to spoil it: what happened, and how often a handler launched."""
    return with_handlers("""
        def observed(*arguments, **attributes):
            before = extension.execution_count()
            return outcome(*arguments, **attributes), extension.execution_count() - before

        def no_room(operands, results):
            results[-1] = (1, 8), "uint8"

        def no_workspace(operands, results):
            results.pop()

        def spare_workspace(operands, results):  # Stored programs may have an unused one.
            results.append(((1, 1), "uint8"))

        result = {
            name: {
                "sound": observed(name),
                "spare": None if call.attributes["workspace"] else observed(name, spare_workspace),
                "no workspace": observed(name, no_workspace) if "gradient" in name else None,
                "stale": observed(name, slice_bytes=[2] * len(problem.tensors)),
                "no room": observed(name, no_room) if "gradient" in name else None,
                **{how: observed(name, spoil) for how, spoil in SPOILED_BUFFERS.items()},
            }
            for name, (problem, call) in sound_calls().items()
        }
    """)


@pytest.mark.parametrize("name", CALLS)
def test_a_hand_made_call_runs_only_on_the_buffers_that_it_describes(name, outcomes):
    assert outcomes[name]["sound"] == ["ran", 1]
    if not sound_calls()[name][1].attributes["workspace"]:
        assert outcomes[name]["spare"] == ["ran", 1]
    causes = dict.fromkeys(SPOILED_BUFFERS, r"buffer \d is not \d slices of|must have \d operands")
    causes["stale"] = "slice_bytes does not match"
    if "gradient" in name:
        causes["no room"] = causes["no workspace"] = "workspace is smaller"
    for how, cause in causes.items():
        error, launches = outcomes[name][how]
        assert re.search(cause, error), how
        assert str(sound_calls()[name][0]) in error
        assert launches == 0


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("convolution", {"image": [2, 4, 32, 16]}, "output does not follow"),
        ("convolution", {"image": [4, 4, 16, 16], "output": [4, 4, 10, 10]}, "slice_bytes"),
        ("convolution", {"image": [1, 8, 16, 16]}, "differ in their batch"),
        ("convolution", {"filter": [2, 2, 7, 7]}, "filter does not tie"),
        ("convolution", {"stride": [0, 0]}, "stride must be 2 numbers from 1"),
        ("convolution", {"low": [0]}, "low must be 2 numbers"),
        ("convolution", {"dtype": "float64"}, "slice_bytes"),
        ("convolution", {"dtype": "half"}, "unknown element type 'half'"),
        ("convolution", {"bias": 1}, "slice_bytes"),
        ("convolution", {"kind": "input_gradient", "activation": "relu"}, "only a forward"),
        ("convolution", {"alignment": 64}, "alignment must divide 16"),
        ("convolution", {"image": [2**60, 4, 16, 16], "output": [2**60, 4, 10, 10]}, "63 bits"),
        ("cudnn pooling", {"window": [2, 4]}, "output does not follow"),
        ("cudnn pooling", {"output": [2, 8, 8, 8]}, "differ in their channels"),
        ("cudnn pooling", {"gradient": 1}, "slice_bytes"),
        ("cudnn softmax", {"shape": [2, 4, 256, 2]}, "slice_bytes"),
        ("activation", {"shape": [-1, -2, 1024, 1]}, "shape must be 4 numbers from 1"),
        ("lrn", {"gradient": 1}, "slice_bytes"),
        ("pooling", {"OUTER": 9}, "slice_bytes"),
        ("pooling", {"TAP": "int32"}, "slice_bytes"),
        ("pooling", {"LANES": 2}, "LANES must divide"),
        ("pooling", {"REDUCTION": "selection"}, "REDUCTION does not go"),
        ("pooling", {"Store": "Load"}, "unknown constant Store"),
        ("pooling", {"STRIDE": [1, 2**27, 2**28 - 1]}, "beyond 32-bit positions"),
        ("pooling", {"kernel": "prelude"}, "unknown kernel 'prelude'"),
        ("softmax", {"LENGTH": 5}, "slice_bytes"),
        ("softmax", {"INDEX": "int8"}, "INDEX must be"),
        ("softmax", {"OUTER": 2**20, "slice_bytes": [2**32] * 2}, "INDEX must be"),
        ("direct", {"BATCH": 3}, "slice_bytes"),
        ("direct", {"LANES": [1, 2, 1]}, "LANES must divide"),
        ("direct", {"LANES": [2, 1, 1]}, "whole channels-last groups"),
        ("direct", {"CHUNK": [1, 1, 8]}, "TILE and CHUNK"),
        ("direct", {"ACROSS": 3}, "ACROSS must divide"),
        ("direct_gradient", {"scalars": [2**22, 8], "workspace": 2**40}, r"from 1 to 2\^22 blocks"),
        ("direct_gradient", {"scalars": [1]}, "scalars must be 2 numbers"),
        ("direct_gradient", {"scalars": [1, 3]}, "columns of a block"),
        ("direct_gradient", {"workspace": 8}, "workspace is smaller than the kernel needs"),
        ("banded", {"BATCH": 2**24, "INDEX": "int64"}, r"from 1 to 2\^22 blocks"),
        ("banded", {"BANDS": 3}, "BANDS must divide"),
        ("banded", {"STRIDE": [1, 2, 2]}, "without stride"),
        ("banded_gradient", {"ROWS": 0}, "ROWS must be from 1"),
        ("tensor_core", {"TILE": [1, 4096, 4096]}, "too large for shared memory"),
        ("tensor_core", {"TILE": [1, 4, 8], "ROWS": 3}, "ROWS must divide"),
        ("tensor_core", {"PADDING_MODE": 2, "LOW": [0, 16, 0]}, "would read outside the image"),
        ("tensor_core", {"EPILOGUE": [0, 0, 0, 0]}, "slice_bytes"),
        ("tensor_core", {"EPILOGUE": [0, 0, 1, 1, 0, 1, 1]}, "bad argument"),
        ("tensor_core", {"EPILOGUE": [0, 0, 1, 999, 0, 1]}, "bad primitive"),
        ("tensor_core", {"EPILOGUE": [1, 0, 9, 0, 0, 0]}, "bad type"),
        ("tensor_core", {"EPILOGUE": [0, 0, 10**6]}, "bad length"),
        ("tensor_core", {"EPILOGUE": [0, 0, 0]}, "cut short"),
        ("tensor_core", {"EPILOGUE": [0, 0, 0, 0, 0]}, "left over"),
        ("tensor_core", {"EPILOGUE": [0, 2, 1, 2, 0, 2, 0, 0, 0, 0]}, "sums must come last"),
        ("tensor_core", {"EPILOGUE": "x"}, "wrong type"),
        ("tensor_core", {"PROLOGUE_BODY": "x"}, "unknown constant"),
        ("tensor_core", {"ACTIVATION": 12}, "ACTIVATION must be from 0 to 11"),
        ("tensor_core_gradient", {"scalars": [10**6]}, "more splits than tiles"),
        ("row_norm", {"TEAM": 3}, "must divide a block"),
        ("row_norm", {"RESULT": "float32"}, "LANES must fit one load"),
        ("channel_sums", {"scalars": [1, 8, 256, 2**17]}, "too many parts"),
        ("channel_sums", {"ROWS": 256, "COLUMNS": 2}, "COLUMNS must be from 1 to 1"),
        ("interpolation", {"TAPS": [1, 17, 2]}, "TAPS must fit IMAGE"),
        ("interpolation", {"PASSES": [-1, 2, 0]}, "skip none"),
        ("interpolation", {"PASSES": [-1, -1, 0]}, "a copied axis must keep its size"),
        ("interpolation", {"scalars": [8, 9]}, "1 to 1024 rounds"),
        ("grid_sample", {"TEAM": 3}, "TEAM must be a power of two"),
        ("grid_sample", {"GRID": "float16"}, "GRID must be the type of ELEMENT"),
        ("grid_sample_image_gradient", {"DETERMINISTIC": 1}, "can be PAIRED"),
        ("grid_sample_image_gradient", {"DETERMINISTIC": 1, "PAIRED": 0}, "workspace is smaller"),
        ("mend", {"WINDOW": [1, 8, 7]}, "slice_bytes"),
    ],
)
def test_attributes_that_contradict_each_other_are_refused(name, change, cause):
    _, call = sound_calls()[name]
    with pytest.raises(jco.CudnnError, match=cause):
        extension.buffers_of(call.family, {**call.attributes, **change})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_candidate_that_a_route_offers_passes_the_checks(family):
    for seed in range(4 if ON_GPU else 2):
        for problem in problems_in(random_case(family, np.random.default_rng([11, seed]))):
            for final, call in every_candidate(problem, SOME_GPU):
                assert handler_accepts(call)
                if final:
                    assert_call_fits(call, final)


def test_a_stored_program_never_runs_an_engine_that_is_known_to_be_wrong():
    alone, among_others = with_handlers("""
        from jax_cudnn_ops.core.gpu import local_gpu
        from jax_cudnn_ops.ops import primitive
        from jax_cudnn_ops.tuning.choice import Choice

        stamp = [local_gpu().cudnn_version, local_gpu().architecture]
        stored = {"engine": 1, "knobs": [], "compiles": 0, "stamp": stamp, "workspace": 2**20}
        primitive.choose = lambda *_: Choice("cudnn", "", (), stored)

        def gradient(other_engines):
            mock.ENGINES = other_engines
            loss = lambda w, x: nn.conv(x, w, padding=[(2, 0)]).sum()
            try:
                with jax.enable_x64(True), jco.options(deterministic=True):
                    arrays = np.ones((8, 8, 3)), np.ones((2, 8, 16))
                    return jax.jit(jax.grad(loss))(*arrays)[0, 0].tolist()
            except jax.errors.JaxRuntimeError as error:
                return str(error)

        result = gradient(0), gradient(3)
    """)
    if ON_GPU:  # The real cuDNN always has another.
        assert alone == among_others == [28, 30, 32]
    else:
        assert "the one that it names is blocked" in alone
        assert isinstance(among_others, list), among_others


@only_on_mocks
def test_a_stored_program_checks_its_engine_on_as_much_as_fits_or_fails():
    blocked, roomy, short, full = with_handlers("""
        def attempt(engine, room):
            sizes = []

            def allocate(pointer, size, *_):
                if size > room:
                    return mock.OUT_OF_DEVICE_MEMORY
                sizes.append(size)
                return allocate_anyway(pointer, size)

            mock._EFFECTS["cuMemAlloc_v2"] = allocate
            named = {"engine": engine, "stamp": [91900, 90]}
            return outcome("convolution", **named), sizes

        allocate_anyway, mock.ENGINES = mock._EFFECTS["cuMemAlloc_v2"], 0
        roomy = attempt(0, 2**30)
        result = attempt(5, 2**30), roomy, attempt(1, roomy[1][0] - 1), attempt(2, 0)
    """)
    assert "the one that it names is blocked" in blocked[0]
    assert (roomy[0], short[0]) == ("ran", "ran")
    assert short[1][0] < roomy[1][0]
    assert "no room to check cuDNN's engine" in full[0]


def test_the_stub_names_what_the_extension_has():
    stub = (Path(jco.__file__).parent / "_extension.pyi").read_text()
    public = {name for name in dir(extension) if not name.startswith("_")}
    assert set(re.findall(r"(?m)^(?:def |class )?([A-Za-z]\w+)[(:]", stub)) == public


@only_on_mocks
@pytest.mark.parametrize("name", ["convolution", "cudnn pooling", "lrn", "direct_gradient"])
def test_the_execute_stage_only_launches(name):
    # As in a process that has loaded an exported program: nothing has started cuDNN.
    calls = with_handlers(f"""
        assert outcome({name!r}) == "ran"
        result = mock.calls[mock.calls.index("execute") :]
    """)
    # A variant pack is a descriptor on the host.
    allowed = r"execute|cuCtx\w+|cudnnSetStream|cudnnBackend\w+|cuModuleUnload|cudnnDestroy\w+"
    launched = {call for call in calls if not re.fullmatch(allowed, call)}
    assert launched <= {"cuLaunchKernel", "cudnnPoolingForward", "cudnnLRNCrossChannelForward"}
    assert launched or "cudnnBackendExecute" in calls


@only_on_mocks
def test_a_librarys_failure_names_the_problem():
    error = with_handlers("""
        mock.failing["cudnnBackendExecute"] = mock.NOT_SUPPORTED
        result = outcome("convolution")
    """)
    assert re.search(r"cudnnBackendExecute: MOCK_FAILURE.*conv bfloat16 2x4x16x16 -> ", error)


@only_on_mocks
@pytest.mark.parametrize(
    ("setting", "fault"),
    [
        ({"cudnn": 90701}, "cuDNN 9.7.1 is loaded, and 9.8.0 is the oldest supported"),
        ({"cudnn": 90800}, None),
        ({"architecture": 130}, "NVRTC 13.0 cannot compile for sm_130"),
    ],
)
def test_libraries_that_are_too_old_leave_the_work_to_xla(setting, fault):
    warned, sums, ran = with_handlers(f"""
        import warnings
        mock.settings.update({setting})
        with warnings.catch_warnings(record=True) as caught:
            sums = nn.conv(np.ones((1, 64, 3), "float32"), np.ones((64, 64, 3), "float32"))
        warned = [str(warning.message) for warning in caught]
        result = warned, sums.ravel().tolist(), extension.execution_count()
    """)
    if fault is None:
        assert (warned, ran) == ([], 1)
    else:
        assert [fault in message for message in warned] == [True]
        assert (sums, ran) == ([192] * 64, 0)


@only_on_mocks
@pytest.mark.parametrize(
    ("function", "status"),
    [("cudnnBackendFinalize", "PART_MISSING"), ("cudnnBackendExecute", "PARTS_DIFFER")],
)
def test_a_broken_cudnn_gives_one_warning_and_leaves_no_choice_behind(function, status, tmp_path):
    warned, routes, entries = with_handlers(f"""
        import warnings
        def route(length):
            arrays = np.ones((1, 64, length), "float32"), np.ones((64, 64, 3), "float32")
            return jco.explain(nn.conv, *arrays)[0].route

        jco.configure(cache_dir={str(tmp_path)!r})
        mock.failing[{function!r}] = mock.{status}
        with warnings.catch_warnings(record=True) as caught:
            routes, entries = [route(8), route(9)], jco.cache_info().entries
        mock.failing.clear()
        result = [str(warning.message) for warning in caught], [*routes, route(8)], entries
    """)
    assert [f"cuDNN is not usable: {function}" in message for message in warned] == [True]
    assert (routes, entries) == (["reference", "reference", "cudnn"], 0)


@only_on_mocks
@pytest.mark.parametrize(
    ("free_bytes", "expected"),
    [(2**34, r"reference: .*skipped: \d+ failed to run"), (2**29, "shortage: cudnnBackendExecute")],
)
def test_a_greedy_engine_is_skipped_and_a_true_shortage_is_raised(free_bytes, expected):
    outcome = with_handlers(f"""
        from jax_cudnn_ops.core.errors import OutOfMemoryError
        mock.settings["free_bytes"] = {free_bytes}
        mock.failing["cudnnBackendExecute"] = mock.OUT_OF_MEMORY
        try:
            (row,) = jco.explain(nn.conv, np.ones((1, 64, 8), "f4"), np.ones((64, 64, 3), "f4"))
            result = f"{{row.route}}: {{row.reason}}"
        except OutOfMemoryError as error:
            result = f"shortage: {{error}}"
    """)
    assert re.match(expected, outcome)


@only_on_mocks
def test_the_tuner_and_the_handlers_work_together_and_steps_build_nothing():
    reasons, steps, plans = with_handlers("""
        import collections, gc

        def loss(x, stem, depthwise):
            y = nn.conv(nn.conv(x, stem, stride=2), depthwise, padding=3, groups=16)
            return nn.softmax(nn.max_pool(y, 2), 1).var()

        arrays = [jnp.ones(s, "bfloat16") for s in ((2, 3, 32, 32), (16, 3, 3, 3), (16, 1, 7, 7))]
        step = jax.jit(jax.grad(loss, (0, 1, 2)))
        reasons = [row.reason for row in jco.explain(step, *arrays)]
        jax.block_until_ready(step(*arrays))
        mock.calls.clear()
        for _ in range(50):
            jax.block_until_ready(step(*arrays))
        steps, plans = collections.Counter(mock.calls), [extension.live_plan_count()]
        del step
        jax.clear_caches()
        gc.collect()
        result = reasons, steps, [*plans, extension.live_plan_count()]
    """)
    assert len(reasons) == 10
    assert all(reason.startswith("fastest timed,") for reason in reasons)
    assert steps["execute"] >= 50 * 10
    assert not {"cuModuleLoadData", "cudnnCreate", "cudnnBackendGetAttribute"} & set(steps)
    assert steps.get("cudnnBackendCreateDescriptor") == steps.get("cudnnBackendDestroyDescriptor")
    assert plans[0] >= 10
    assert plans[1] == 0


@pytest.mark.parametrize("call", ["nn.conv(x, w)", "jco.conv_general_dilated(x, w, (1,), 'VALID')"])
def test_an_eager_calls_plan_is_freed_after_many_other_shapes(call):
    before, after = with_handlers(f"""
        import gc

        jco.configure(route="cudnn", selection="heuristic", strict=True)
        w = np.ones((8, 8, 3), "float16")
        layer = lambda x: {call}
        layer(np.ones((1, 8, 15), "float16")).block_until_ready()
        result = [extension.live_plan_count()]
        for length in range(16, 16 + 1024):
            jax.eval_shape(lambda x: layer(x), jax.ShapeDtypeStruct((1, 8, length), "float16"))
        gc.collect()
        result.append(extension.live_plan_count())
    """)
    assert (before, after) == (1, 0)
