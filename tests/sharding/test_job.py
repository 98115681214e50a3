"""Tuning under `jax.distributed`, and a cache that is shipped read-only."""

import errno
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn
from jax_cudnn_ops.core import jax_internals
from jax_cudnn_ops.diagnostics import explain
from jax_cudnn_ops.diagnostics.info import info
from jax_cudnn_ops.tuning import agreement, cache, selection

from support import ON_GPU, ROOT, cuda_text
from support.fake_gpu import FakeGpu

pytestmark = [pytest.mark.usefixtures("empty_cache"), pytest.mark.filterwarnings("error")]

# `support` starts a back end, so it is imported last.
PROCESS = """
import pathlib, sys, jax
process, victim, port, timeout = map(int, sys.argv[1:5])
jax.distributed.initialize(
    f"localhost:{port}", 2, process, [0], cluster_detection_method="deactivate",
    coordinator_bind_address=f"localhost:{port}", initialization_timeout=120,
    heartbeat_timeout_seconds=timeout, shutdown_timeout_seconds=timeout,
)
from support import job
job.main(process, victim, pathlib.Path(sys.argv[5]))
"""


def run_job(folder, victim, timeout, **settings):
    """Each process's reports, and the seconds for which the other outlived the victim."""
    with socket.create_server(("localhost", 0)) as spare:
        port = spare.getsockname()[1]
    paths = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(paths)}
    logs, processes = [folder / f"{n}.log" for n in range(2)], []
    try:
        for number, path in enumerate(logs):
            command = [sys.executable, "-c", PROCESS, *map(str, (number, victim, port, timeout))]
            with path.open("w") as log:
                started = subprocess.Popen(
                    [*command, folder], env=environment, stdout=log, stderr=log
                )
            processes.append(started)
        assert processes[victim].wait(200) == 9
        death = time.monotonic()
        processes[1 - victim].wait(2 * timeout + 60)
        seconds = time.monotonic() - death
    finally:
        for process, path in zip(processes, logs):
            process.kill()
            process.wait()
            print(f"--- {path.name}\n{path.read_text()[-8000:]}")
    reports = (re.findall(r"(?m)^report (.*)", path.read_text()) for path in logs)
    return [
        {k: v for line in lines for k, v in json.loads(line).items()} for lines in reports
    ], seconds


def check_job(folder, victim, timeout, **settings):
    reports, seconds = run_job(folder, victim, timeout, **settings)
    first, second = reports
    print(f"process {1 - victim} ended {seconds:.1f} s after process {victim}")
    assert (first["program"], first["rows"]) == (second["program"], second["rows"])
    assert first["calls"] >= len(first["rows"]) == 3
    for _, time_us, reason in first["rows"]:
        assert time_us > 0
        assert re.match(r"fastest timed.*\(for the job, by process [01]\)", reason)
    # Both caches now hold the job's choices. A busy host may leave some unstored.
    common = first["after"].keys() & second["after"].keys()
    assert common
    assert all(first["after"][label] == second["after"][label] for label in common)
    assert "process 1 of 2, which agree on their choices" in second["info"]
    # JAX ends the job: at once if its coordinator has gone, or else by its two timeouts.
    assert seconds < 2 * timeout + 15
    assert victim == 0 or first["survived"]
    return reports


def test_two_processes_agree_and_one_outlives_the_other(tmp_path):
    first, second = check_job(tmp_path, 1, 5, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert (len(first["before"]), len(second["before"]), len(first["after"])) == (1, 2, 3)
    assert not first["before"].items() <= second["before"].items()
    assert min(first["slices"], second["slices"]) >= 2 * 11


@pytest.mark.gpu
@pytest.mark.parametrize("victim", [0, 1])
def test_two_processes_share_the_gpu(victim, tmp_path):
    check_job(
        tmp_path, victim, 20, JAX_PLATFORMS="cuda", XLA_FLAGS="--xla_gpu_shard_autotuning=false"
    )


class Service(dict):
    """The key-value store, with the real one's errors."""

    failure = None

    def key_value_try_get(self, key):
        if self.failure or key not in self:
            raise jax.errors.JaxRuntimeError(self.failure or f"NOT_FOUND: {key}")
        return self[key]

    def key_value_set(self, key, value):
        if key in self:
            raise jax.errors.JaxRuntimeError(f"ALREADY_EXISTS: {key}")
        self[key] = value


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(explain, "_platform_of", lambda devices: "gpu")
    with jco.options(route="cudnn"):
        yield FakeGpu(monkeypatch)


@pytest.fixture
def service(monkeypatch):
    store = Service()
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax_internals, "coordination_client", lambda: store)
    monkeypatch.setattr(agreement, "_failure", None)
    return store


def row(batch=2):
    x, w = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((batch, 8, 8, 64), (64, 64, 3, 3)))
    (found,) = jco.explain(lambda x, w: nn.conv(x, w, channels_last=True), x, w)
    return found


def as_a_new_process():
    cache._memory.clear()
    cache._counts.clear()


def make_read_only(monkeypatch):
    """Gives the files that are then tried. Modes would not stop a test that runs as root."""
    tried = []

    def refuse(path, text):
        tried.append(path)
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "write_text", refuse)
    return tried


@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_late_process_takes_the_jobs_choice(fake, service, is_read_only, tmp_path, monkeypatch):
    first = row()
    assert first.reason == "fastest timed (for the job, by process 0), engine 1"
    fake.engines[2].time_us, fake.timed = 1, []
    tried = make_read_only(monkeypatch) if is_read_only else []
    with jco.options(cache_dir=tmp_path / "another"):
        assert row() == first
        assert len(list(cache.stored_choices())) + len(tried) == 1
    assert not fake.timed


def test_a_process_that_is_overtaken_while_tuning_drops_its_own_choice(fake, service, monkeypatch):
    first, offers = row(), dict(service)
    service.clear()
    jco.clear_cache()
    fake.engines[2].time_us, fastest = 1, selection.fastest
    monkeypatch.setattr(selection, "fastest", lambda *a: service.update(offers) or fastest(*a))
    assert row() == first
    assert [choice.settings["engine"] for _, choice in cache.stored_choices()] == [1]


def test_a_choice_from_other_hardware_is_checked_and_not_stored(fake, service):
    first = row()
    jco.clear_cache()
    fake.gpu, fake.checked = type(fake.gpu)(**vars(fake.gpu) | {"model": "Another GPU"}), []
    assert row() == first
    assert (fake.checked, jco.cache_info().entries) == ([(1, 2)], 0)
    jco.clear_cache()
    fake.engines[1].answer = "wrong"
    with pytest.raises(jco.CudnnError, match=r"process 0 made on Fake GPU.*this is Another GPU"):
        row()


@pytest.mark.parametrize("cause", ["has moved its key-value store", "UNAVAILABLE: no route"])
def test_without_the_service_a_job_warns_once_and_is_not_tuned(fake, service, cause, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jax.distributed, "is_initialized", lambda: False)
        assert row().reason == "fastest timed, engine 1"
        assert re.search(r"jax.distributed +not initialized", info())
    service.failure = cause
    if "moved" in cause:
        monkeypatch.setattr(jax_internals, "coordination_client", lambda: None)
    with pytest.warns(UserWarning, match=cause) as warned:
        reasons = {row().reason, row(4).reason}
    assert reasons == {"heuristic (the job's coordination service is unavailable), engine 0"}
    assert len(warned) == 1
    assert re.search(f"jax.distributed +heuristic choices.*{cause}", info())


@pytest.mark.parametrize("is_in_job", [False, True])
def test_a_shipped_cache_is_only_read(is_in_job, monkeypatch, request):
    """It is prepared for an abstract mesh, as on a machine that lacks the job's GPUs."""

    def lowered(mesh):
        x = jax.ShapeDtypeStruct(
            (8, 32, 32, 64), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P("x"))
        )
        w = jax.ShapeDtypeStruct((64, 1, 3, 3), "bfloat16")
        return cuda_text(lambda x, w: nn.conv(x, w, groups=64, channels_last=True), x, w)

    if not ON_GPU:
        FakeGpu(monkeypatch)
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    prepared = lowered(mesh.abstract_mesh)
    as_a_new_process()
    tried = make_read_only(monkeypatch)
    if is_in_job:
        request.getfixturevalue("service")
    assert "@jax_cudnn_ops" in prepared
    assert lowered(mesh) == prepared
    assert (jco.cache_info()[1:3], tried) == ((1, 0), [])


def test_a_read_only_cache_that_lacks_a_choice_says_so(fake, monkeypatch):
    make_read_only(monkeypatch)
    with jco.options(selection="heuristic"):
        row()
    with pytest.warns(UserWarning, match="lacks a choice and cannot be written"):
        assert row().reason == "fastest timed, engine 1"


def test_a_cache_of_another_user_says_how_to_open_it(fake, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "read_bytes", refuse)
    with pytest.warns(UserWarning, match="chmod -R a\\+rX"):
        row()
