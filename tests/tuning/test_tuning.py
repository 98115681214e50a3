"""The tuner's decisions and its memory, against a fake GPU."""

import contextlib
import dataclasses
import gc
import re
import weakref

import jax
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops import nn
from jax_cudnn_ops.__main__ import main
from jax_cudnn_ops.core import gpu
from jax_cudnn_ops.diagnostics import explain
from jax_cudnn_ops.ops.convolution.routes import tensor_core, wgmma
from jax_cudnn_ops.tuning import cache, search, selection, timing
from jax_cudnn_ops.tuning.store import Store

from support import cuda_text
from support.fake_gpu import Engine, FakeGpu

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def fake(monkeypatch):
    selection._warn_once.cache_clear()
    # They would outrun the engines.
    monkeypatch.setattr(tensor_core, "_suits", lambda problem: False)
    monkeypatch.setattr(wgmma, "_why_unable", lambda *_: "it is left out")
    return FakeGpu(monkeypatch)


def engine(shape=(2, 8, 8, 8), dtype="bfloat16", layer=None, features=8, **options):
    """The engine that lowering writes into the call, or None for the reference."""
    layer = {"channels_last": True, **(layer or {})}
    x, w = (
        jax.ShapeDtypeStruct(shape, dtype),
        jax.ShapeDtypeStruct((features, shape[-1], 3, 3), dtype),
    )
    with jco.options(**options):
        found = re.search(r"engine = (\d+)", cuda_text(lambda x, w: nn.conv(x, w, **layer), x, w))
    return found and int(found[1])


def as_a_new_process():
    cache._memory.clear()
    cache._counts.clear()


@pytest.mark.parametrize("selection", ["autotune", "exhaustive"])
def test_the_fastest_engine_wins(fake, selection):
    assert engine(selection=selection) == 1


@pytest.mark.parametrize("options", [{"selection": "heuristic"}, {"deterministic": True}])
def test_heuristic_choices_time_nothing_and_ignore_tuned_ones(fake, options):
    assert engine() == 1
    fake.timed.clear()
    assert engine(**options) == 0
    assert not fake.timed


def stored_reason():
    ((_, choice),) = cache.stored_choices()
    return choice.reason


def test_an_engine_beyond_the_workspace_limit_loses_however_fast(fake):
    fake.engines[1] = Engine(10, workspace_bytes=1001)
    assert engine(workspace_limit=1000) == 2
    assert stored_reason() == "fastest timed"


@pytest.mark.parametrize(
    ("flaw", "fault", "level"),
    [
        ({"answer": "wrong"}, "gave a wrong answer", "WARNING"),
        ({"builds": False}, "failed to build", "INFO"),
        ({"launches": 0}, "failed to run", "INFO"),
        ({"launches": 1}, "failed to run", "INFO"),
        ({"answer": "fails"}, "failed to run", "INFO"),
    ],
    ids=str,
)
def test_a_flawed_engine_is_skipped_and_reported(fake, flaw, fault, level, caplog):
    fake.engines[1] = Engine(10, **flaw)
    with caplog.at_level("INFO", "jax_cudnn_ops"):
        assert engine((2, 8, 8, 64), features=64) == 2
    assert stored_reason() == f"fastest timed (skipped: 1 {fault})"
    assert [record.levelname for record in caplog.records] == [level]
    assert f"engine 1 {fault} on conv bfloat16 2x64x8x8" in caplog.text


def test_the_heuristic_choice_skips_and_reports_what_does_not_build(fake, caplog):
    fake.engines[0].builds = False
    with caplog.at_level("INFO", "jax_cudnn_ops"):
        assert engine(selection="heuristic") == 1
    assert re.search(r"engine 0 failed to build on conv .*: not supported", caplog.text)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("answer", "chosen", "reports"),
    [
        ("right", 0, []),
        ("wrong", 1, ["engine 0 gave a wrong answer"]),
        ("fails", 1, ["engine 0 failed to run"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("options", [{"selection": "heuristic"}, {"deterministic": True}], ids=str)
def test_the_heuristic_choice_checks_its_engine(
    fake, options, answer, chosen, reports, compiles, caplog
):
    fake.engines[0] = Engine(30, answer=answer, compiles=compiles)
    with caplog.at_level("INFO", "jax_cudnn_ops"):
        assert engine(**options) == chosen
    assert re.findall(r"jax_cudnn_ops: (.*) on conv", caplog.text) == reports


@pytest.mark.parametrize("selection", ["autotune", "heuristic"])
def test_an_engine_is_checked_once_on_a_stack(fake, selection):
    for _ in range(2):
        engine((2, 8, 8, 64), features=64, selection=selection)
        as_a_new_process()
    assert len(fake.checked) == 1
    fake.gpu = dataclasses.replace(fake.gpu, cudnn_version=92900)
    engine((2, 8, 8, 64), features=64, selection=selection)
    assert len(fake.checked) == 2


def test_a_stored_engine_that_was_never_checked_is_checked_before_use(fake, empty_cache):
    assert engine() == 1
    Store(empty_cache, "checks").clear()
    as_a_new_process()
    fake.engines[1].answer = "wrong"
    assert engine() == 2


@pytest.mark.parametrize("answer", ["right", "wrong"])
def test_free_memory_does_not_change_the_deterministic_choice(fake, answer):
    fake.engines[0].answer, fake.checkable_batch = answer, 4
    assert engine((64, 64, 64, 64), features=64, deterministic=True) == (answer == "wrong")
    assert fake.checked[0] == (0, 4)


def test_an_engine_that_cannot_be_checked_is_not_used(fake):
    fake.checkable_batch = 0
    with pytest.warns(UserWarning, match="XLA will run conv .* no device memory is free"):
        assert engine((5, 8, 8, 8)) is None
    fake.checkable_batch = 5
    assert engine((5, 8, 8, 8)) == 1


@pytest.mark.parametrize("flaw", [{"launches": 0}, {"builds": False}, {"answer": "wrong"}], ids=str)
def test_a_failure_warns_once_and_is_not_remembered(fake, flaw):
    healthy, fake.engines = fake.engines, [Engine(1, **flaw), Engine(2, **flaw)]
    with pytest.warns(
        UserWarning, match=r"XLA will run conv bfloat16 .* engine 0 \w+ .*: "
    ) as caught:
        assert [engine(), engine()] == [None, None]
    assert len(caught) == 1
    with pytest.raises(jco.UnsupportedError, match="no candidate runs it correctly"):
        engine(strict=True)
    assert jco.cache_info().entries == 0
    fake.engines = healthy
    assert engine() == 1


@pytest.mark.parametrize(
    ("answer", "chosen", "report"),
    [
        ("right", "1, 2, 2", None),
        ("wrong", "1, 1, 2", "tile [1, 2, 2], lanes 8 gave a wrong answer"),
        ("fails", "1, 1, 2", "tile [1, 2, 2], lanes 8 failed to run"),
    ],
)
@pytest.mark.parametrize("selection", ["autotune", "heuristic"])
def test_a_kernel_without_a_definition_is_compared_with_the_reference(
    fake, selection, answer, chosen, report, caplog
):
    fake.by_tile = {"[1, 2, 2]": Engine(1, answer=answer), "[1, 1, 2]": Engine(2)}
    x = jax.ShapeDtypeStruct((8, 64, 64, 8), "bfloat16")
    with caplog.at_level("INFO", "jax_cudnn_ops"), jco.options(selection=selection):
        text = cuda_text(lambda x: nn.max_pool(x, 3, 1, channels_last=True), x)
    assert f"TILE = dense<[{chosen}]>" in text
    assert re.findall(r"jax_cudnn_ops: (.*) on max_pool", caplog.text) == [report] * bool(report)


@pytest.mark.parametrize(
    "options", [{}, {"selection": "heuristic"}, {"deterministic": True}], ids=str
)
def test_our_fused_kernel_is_checked_once_and_not_used_if_it_is_wrong(fake, options):
    def family():
        as_a_new_process()
        x, w = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((2, 8, 64), (8, 1, 3)))
        with jco.options(**options):
            text = cuda_text(lambda x, w: nn.conv(x, w, groups=8, activation="silu"), x, w)
        return re.search(r"@jax_cudnn_ops_(\w+)_v1", text)[1]

    assert [family(), family()] == ["kernel"] * 2
    assert len(fake.checked) == 1
    jco.clear_cache()
    fake.kernel.answer = "wrong"
    assert family() == "convolution"


def depthwise_route(groups=8):
    x, w = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((2, groups, 64), (groups, 1, 3)))
    text = cuda_text(lambda x, w: nn.conv(x, w, groups=groups), x, w)
    return re.search(r"@jax_cudnn_ops_(\w+)_v1", text)[1]


def test_a_kernel_that_compiles_too_slowly_is_abandoned_for_this_process(fake):
    fake.kernel_seconds = 10
    assert depthwise_route() == "convolution"
    assert not list(cache.stored_choices())
    as_a_new_process()
    fake.kernel_seconds = 1
    assert depthwise_route() == "kernel"


def test_an_engine_that_compiles_too_slowly_is_abandoned_even_if_it_is_the_only_one(fake):
    slow = Engine(1, compiles=True, seconds_to_build=25)
    fake.engines = [slow, Engine(30), Engine(20, compiles=True, seconds_to_build=1), slow]
    assert engine(selection="exhaustive") == 2
    jco.clear_cache()
    fake.engines = [Engine(1, compiles=True, seconds_to_build=8)]
    assert engine(selection="exhaustive") == 0
    jco.clear_cache()
    fake.engines = [slow]
    with pytest.warns(UserWarning, match="XLA will run conv .* took too long to compile"):
        assert engine(selection="exhaustive") is None


@pytest.mark.parametrize("way", [jco.optimize, jco.install], ids=["optimize", "install"])
def test_a_programs_kernels_are_compiled_ahead_unless_their_choices_are_known(fake, way):
    def loss(x, w, v):
        x = jax.jit(
            lambda x: jax.lax.conv_general_dilated(x, w, [1], "SAME", feature_group_count=8)
        )(x)
        return nn.conv(x, v, groups=8).sum()

    def lower(taps):
        fake.awaited, fake.compiled_later = [], []
        shapes = (2, 8, 64), (8, 1, 3), (8, 1, taps)
        step = jax.value_and_grad(way(loss) if way is jco.optimize else loss, 1)
        with contextlib.nullcontext() if way is jco.optimize else way():
            cuda_text(step, *(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes))
        assert fake.compiled_later == fake.awaited
        return len({call.attributes["problem"] for call in fake.compiled_later})

    assert (lower(4), lower(5)) == (4, 2)


def test_a_programs_engines_compile_together_before_anything_is_timed(fake):
    def loss(x, w):
        return nn.conv(x, w, dilation=2, channels_last=True).sum()

    fake.engines = [Engine(30), Engine(10, compiles=True), Engine(20, compiles=True)]
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((2, 64, 64), (64, 64, 3)))
    for expected in ([(1, 0)] * 3, []):  # The second time, the choices are known.
        fake.built_ahead = []
        cuda_text(jax.value_and_grad(loss, (0, 1)), x, w)
        assert fake.built_ahead == expected


def test_kernels_that_are_timed_after_a_library_are_compiled_ahead(monkeypatch):
    fake = FakeGpu(monkeypatch)
    fake.engines = [Engine(10_000)]
    x = jax.ShapeDtypeStruct((64, 32, 32, 128), "bfloat16")
    w = jax.ShapeDtypeStruct((3, 3, 64, 128), "bfloat16")
    layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 2}
    cuda_text(lambda x, w: jco.conv_general_dilated(x, w, (1, 1), "SAME", **layout), x, w)
    assert fake.timed[0][0] == 0
    assert fake.compiled_later == fake.awaited != []


@pytest.mark.parametrize("mode", ["circular", "reflect"])
def test_a_padded_layer_waits_for_no_kernel_that_was_not_compiled_ahead(mode, monkeypatch):
    def loss(x, w):
        return nn.conv(x, w, padding=1, padding_mode=mode).sum()

    fake = FakeGpu(monkeypatch)
    fake.engines, fake.kernel = [Engine(1000)], Engine(500)
    x, w = (jax.ShapeDtypeStruct(s, "float32") for s in ((32, 32, 64, 64), (48, 32, 3, 3)))
    cuda_text(jax.value_and_grad(loss, (0, 1)), x, w)
    assert len({call.attributes["problem"] for call in fake.awaited}) == 3
    assert all(call in fake.compiled_later for call in fake.awaited)


def test_no_engine_is_started_on_thousands_of_groups_that_our_kernel_runs_well(fake):
    assert depthwise_route(12288) == "kernel"
    assert {number for number, _ in fake.timed} == {None}


@pytest.mark.parametrize("selection", ["autotune", "exhaustive"])
def test_no_candidate_is_started_after_the_deadline(fake, selection, monkeypatch):
    def plan(*arguments):
        clock[0] += 1
        return fake._plan(*arguments)

    clock, fake.engines = [0], [Engine(100 - i / 2) for i in range(100)]
    monkeypatch.setattr(extension, "plan", plan)
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    assert engine(selection=selection) is not None
    assert clock[0] <= 10


def test_a_rewrite_must_gain_more_than_its_own_launch(fake, monkeypatch):
    def plan(ordinal, family, attributes):
        built = fake._plan(ordinal, family, attributes)
        built.time_us -= gain * (attributes["low"] == attributes["high"])
        return built

    monkeypatch.setattr(extension, "plan", plan)
    chosen = []
    for gain in (1, 5):
        jco.clear_cache()
        engine(layer={"padding": [(0, 1), (0, 1)]})
        chosen += [(gain, choice.rewrites) for _, choice in cache.stored_choices()]
    assert chosen == [(1, []), (5, ["evenly_padded"])]


def test_a_hopeless_engine_runs_on_a_fraction_only(fake):
    fake.engines = [Engine(100), Engine(90), Engine(1e6)]
    assert engine((64, 64, 64, 64), features=64) == 1
    assert [batch for number, batch in fake.timed if number == 2] == [4]


def test_a_wrong_engine_rules_out_no_other(fake):
    fake.engines = [Engine(100, answer="wrong"), Engine(1e6)]
    assert engine((64, 64, 64, 64), features=64) == 1


def test_without_memory_to_spare_the_heuristic_choice_is_not_cached(fake):
    fake.has_room = False
    assert engine() == 0
    assert jco.cache_info().entries == 0
    fake.has_room = True
    assert engine() == 1


def test_without_memory_to_spare_a_large_workspace_is_passed_over(fake):
    fake.has_room = False
    fake.engines = [Engine(30, workspace_bytes=2**29), Engine(31)]
    assert engine() == 1


def test_a_true_shortage_is_named(fake, monkeypatch):
    def short(*_):
        raise extension.OutOfMemoryError("CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(extension, "plan", short)
    with pytest.raises(jco.CudnnError, match=r"OUT_OF_MEMORY.*conv bfloat16 2x8x8x8"):
        engine()


def test_choices_come_from_memory_then_from_disk(fake, empty_cache):
    assert [engine(), engine()] == [1, 1]
    assert jco.cache_info() == (1, 0, 1, 1, empty_cache)
    as_a_new_process()
    fake.timed.clear()
    assert engine() == 1
    assert jco.cache_info() == (0, 1, 0, 1, empty_cache)
    assert not fake.timed
    jco.clear_cache()
    assert jco.cache_info() == (0, 0, 0, 0, empty_cache)


def test_no_cache_dir_keeps_choices_in_memory(fake, empty_cache):
    with jco.options(cache_dir=None):
        assert [engine(), engine()] == [1, 1]
        assert jco.cache_info() == (1, 0, 1, 1, None)
    assert not empty_cache.exists()


@pytest.mark.parametrize(
    "change",
    [
        {"deterministic": True},
        {"allow_inexact": True},
        {"workspace_limit": 5},
        {"selection": "exhaustive"},
        {"layer": {"precision": "highest"}},
        {"layer": {"channels_last": False}},
        {"layer": {"activation": "relu"}},
    ],
    ids=str,
)
def test_what_can_change_a_choice_is_in_its_key(fake, change):
    engine(dtype="float32")
    engine(dtype="float32", **change)
    assert jco.cache_info()[:3] == (0, 0, 2)


@pytest.mark.parametrize("change", [{"model": "Another GPU"}, {"cudnn_version": 92000}], ids=str)
def test_choices_are_per_gpu_model_and_cudnn_version(fake, change):
    engine()
    fake.gpu = dataclasses.replace(fake.gpu, **change)
    engine()
    assert jco.cache_info().misses == 2


def test_the_memory_cache_is_bounded(fake, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_IN_MEMORY", 3)
    with jco.options(cache_dir=None):
        for batch in range(1, 6):
            engine((batch, 8, 8, 8))
        assert jco.cache_info().entries == 3


def test_a_damaged_entry_is_tuned_again(fake, empty_cache):
    engine()
    (entry,) = empty_cache.rglob("choices/*.json")
    entry.write_text(entry.read_text().replace('"engine": 1', '"engine": 0'))
    as_a_new_process()
    with pytest.warns(UserWarning, match="unreadable entry"):
        assert engine() == 1


def restore(folder, edit):
    """Edits the one stored choice, and gives it a sound checksum."""
    store = Store(folder, "choices")
    ((key, value),) = store.items(lambda *entry: entry)
    store.write(key, edit(value))
    as_a_new_process()


def with_settings(**changes):
    return lambda value: {**value, "settings": {**value["settings"], **changes}}


@pytest.mark.parametrize(
    "edit",
    [
        lambda value: [value],
        lambda value: {**value, "surprise": 1},
        lambda value: {**value, "route": "unheard_of"},
        lambda value: {**value, "rewrites": ["unheard_of"]},
        lambda value: {**value, "rewrites": 7},
        lambda value: {**value, "settings": {}},
        with_settings(workspace=2**40),
        with_settings(workspace="much"),
        with_settings(engine="first"),
        with_settings(knobs=[1.5]),
        with_settings(stamp="here"),
        with_settings(image=[200, 8, 8, 8]),
    ],
)
def test_a_choice_that_no_tuner_made_is_never_run(fake, empty_cache, edit):
    engine()
    restore(empty_cache, edit)
    fake.engines[2].time_us = 1
    with pytest.warns(UserWarning, match="unreadable entry"):
        assert engine() == 2


def test_a_choice_whose_rewrite_no_longer_applies_is_made_again(fake, empty_cache):
    engine()
    restore(empty_cache, lambda value: {**value, "rewrites": ["merged_groups"]})
    fake.engines[2].time_us = 1
    assert engine() == 2


def test_a_choice_whose_engine_has_been_blocked_is_made_again(fake, empty_cache):
    engine()
    restore(empty_cache, with_settings(engine=2))
    assert engine() == 2
    restore(empty_cache, with_settings(engine=5))
    assert engine() == 1


def test_compiling_does_not_use_up_the_other_engines_time(fake, monkeypatch):
    def plan(ordinal, family, attributes):
        clock[0] += 5 * attributes["compiles"]
        return fake._plan(ordinal, family, attributes)

    clock, fake.engines = [0], [Engine(30, compiles=True), Engine(20), Engine(10)]
    monkeypatch.setattr(extension, "plan", plan)
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    assert engine() == 2


@pytest.mark.parametrize(("engine_us", "time_us"), [(3000, 200), (300, 300)])
def test_a_slow_library_does_not_use_up_the_turn_of_a_kernel_that_is_far_ahead(
    fake, monkeypatch, engine_us, time_us
):
    fake.engines, fake.kernel = [Engine(engine_us)], Engine(200)
    monkeypatch.setattr(search, "_SECONDS_A_PROBLEM", 0)
    monkeypatch.setattr(explain, "_platform_of", lambda devices: "gpu")
    x, w = (jax.ShapeDtypeStruct(s, "float32") for s in [(256, 84, 84, 64), (512, 4, 8, 8)])
    (row,) = jco.explain(nn.conv, x, w, stride=4, groups=16, channels_last=True)
    assert row.time_us == time_us


def test_the_command_line_lists_and_clears(fake, empty_cache, capsys):
    engine()
    main(["cache", "list"])
    assert re.search(
        r"conv bfloat16 2x8x8x8 .* cudnn +10.0 .*engine 1 +Fake GPU +9.19.0",
        capsys.readouterr().out,
    )
    main(["cache", "clear"])
    assert f"removed 1 entries from {empty_cache}" in capsys.readouterr().out
    assert not list(empty_cache.rglob("*.json"))


def test_info_names_versions_and_options(empty_cache, capsys):
    main(["info"])
    assert re.search(
        rf"(?s)jax +{jax.__version__}.*GPU.*cache_dir +{empty_cache}", capsys.readouterr().out
    )


@pytest.mark.parametrize("way", [cuda_text, jco.explain])
def test_a_steps_tuning_has_one_progress_bar_on_a_terminal_only(fake, capsys, monkeypatch, way):
    def tune(*sizes):
        def layers(x, w):
            return [nn.conv(x[:size], w, channels_last=True) for size in sizes]

        way(layers, *(jax.ShapeDtypeStruct(s, "bfloat16") for s in [(9, 8, 8, 8), (8, 8, 3, 3)]))
        return capsys.readouterr().err

    monkeypatch.setattr(explain, "_platform_of", lambda devices: "gpu")
    assert tune(1) == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    gc.disable()  # The bar must go at once.
    try:
        shown = tune(1, 2, 3, 2, 4)
    finally:
        gc.enable()
    counts = [*dict.fromkeys(re.findall(r"tuning (\d/\d)", shown))]
    assert counts[:3] == ["0/3", "1/3", "2/3"]
    assert "conv bfloat16 3x8x8x8" in shown
    assert re.search(r"\r +\r$", shown)
    assert tune(1, 2) == ""


@pytest.mark.parametrize("loader", ["start_cudnn", "nvrtc_architectures"])
def test_a_missing_library_gives_a_warning_and_the_reference(fake, monkeypatch, loader):
    def missing(*_):
        raise jco.CudnnError("libsome.so.9: cannot open shared object file")

    monkeypatch.setattr(extension, "start_cudnn", lambda ordinal: None)
    monkeypatch.setattr(extension, loader, missing)
    with pytest.warns(UserWarning, match=r"libsome.so.9: cannot open.*cuda12 or cuda13") as caught:
        fake.gpu = gpu._start_cudnn(fake.gpu)
    assert [engine(), engine((3, 8, 8, 8))] == [None, None]
    assert len(caught) == 1
    with pytest.raises(jco.UnsupportedError, match="cuDNN is not usable"):
        engine(strict=True)


def test_two_copies_of_cudnn_are_both_named(fake, monkeypatch):
    memory_map = (
        "7f00-7f01 r-xp 0 08:01 1 /usr/lib/libcudnn_graph.so.9.8.0\n"
        "7f02-7f03 r-xp 0 08:01 2 /my env/nvidia/cudnn/lib/libcudnn.so.9\n"
        "7f04-7f05 rw-p 0 00:00 0 [heap]\n"
    )
    folders = gpu.cudnn_folders(memory_map)
    monkeypatch.setattr(extension, "start_cudnn", lambda ordinal: None)
    monkeypatch.setattr(extension, "nvrtc_architectures", lambda: [90])
    monkeypatch.setattr(gpu, "cudnn_folders", lambda: folders)
    with pytest.warns(UserWarning, match="from /my env/nvidia/cudnn/lib and /usr/lib"):
        assert gpu._start_cudnn(fake.gpu).fault


def test_only_one_bench_holds_memory_at_a_time(fake, monkeypatch):
    benches, held = [], []

    class Bench:
        def __init__(self, *arguments):
            held.append(sum(bench() is not None for bench in benches))
            benches.append(weakref.ref(self))
            vars(self).update(vars(fake._bench(*arguments)))

    monkeypatch.setattr(timing, "Bench", Bench)
    engine(route="cudnn", selection="exhaustive")
    assert len(held) > 1
    assert set(held) == {0}
