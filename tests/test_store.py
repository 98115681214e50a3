"""The files of the disk cache, damaged and contended."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jax_cudnn_ops.store import Store

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: b"",
        lambda text: b"\xff\xfe\x00garbage",
        lambda text: b"[1]",
        lambda text: text.replace(b"lost", b"cost"),
        lambda text: json.dumps({**json.loads(text), "format": 2}).encode(),
    ],
)
def test_damage_costs_one_entry_and_one_warning(tmp_path, damage):
    store = Store(tmp_path, "choices")
    store.write("bad", "lost")
    (path,) = tmp_path.rglob("*.json")
    path.write_bytes(damage(path.read_bytes()))
    store.write("good", "kept")
    with pytest.warns(UserWarning, match=path.name):
        assert store.read("bad") is None
    assert list(store.items()) == [("good", "kept")]
    store.write("bad", "mended")
    assert store.read("bad") == "mended"


def test_a_folder_that_cannot_be_made_warns_once(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "cache", "choices")
    with pytest.warns(UserWarning, match="cannot be written"):
        store.write("key", 1)
    store.write("other", 2)
    assert (store.read("key"), list(store.items())) == (None, [])


def test_a_full_disk_keeps_the_old_entry(tmp_path, monkeypatch):
    def write_half(path, text):
        path.write_bytes(text[:9].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    store = Store(tmp_path, "choices")
    store.write("key", "old")
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.warns(UserWarning, match="No space left"):
        store.write("key", "new")
    assert store.read("key") == "old"
    assert not list(tmp_path.rglob("*.tmp"))


def test_eight_writers_at_once(tmp_path):
    def work(number):
        store = Store(tmp_path, "choices")
        for _ in range(25):
            store.write("shared", [number] * 5000)
            assert len(set(store.read("shared"))) == 1

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_clearing_takes_a_killed_writers_draft_and_nobody_elses_files(tmp_path):
    store = Store(tmp_path, "choices")
    store.write("key", 1)
    (entry,) = tmp_path.rglob("*.json")
    entry.with_suffix(".0123.tmp").write_text('{"for')
    others = {entry.with_name("notes.json"), tmp_path / "v2" / "choices" / entry.name}
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert list(store.items()) == [("key", 1)]
    store.clear()
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == others
