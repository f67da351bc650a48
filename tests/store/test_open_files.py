"""Windows refuses to rename, replace or delete a file that is open, as each new one is under a virus scanner."""

import os
import threading

import pytest

from comfyui_kiln.contract import messages
from comfyui_kiln.store import Scratch, write_archive
from comfyui_kiln.system import patient_files
from store.samples import files_of, hits, key_of, leftovers, publish, write_files
from support.systems import windows_only

pytestmark = windows_only


@pytest.fixture
def refusals(monkeypatch):
    """Plays a scanner, which has a file open at the first attempt to change it. Gives the calls that this foiled."""
    foiled, scanned = [], set()

    def scanning(call):
        def scan_and_call(*paths):
            files = [path for path in paths if os.path.isfile(path)]
            if call.__name__ == "rename":
                files += [path for path in paths[0].rglob("*") if path.is_file()]
            for path in {os.fspath(path) for path in files} - scanned:
                scanned.add(path)
                threading.Timer(0.05, os.close, [os.open(path, os.O_RDONLY)]).start()
            try:
                return call(*paths)
            except PermissionError:
                foiled.append(call.__name__)
                raise

        return scan_and_call

    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, scanning(getattr(os, name)))
    return foiled


def test_a_released_claim_is_free_at_once(store, refusals):
    for _ in range(2):
        with store.claim(key_of("a")) as claim:
            assert claim.held
    assert leftovers(store.root) == []
    assert "unlink" in refusals


def test_entries_are_published_replaced_and_removed(store, tmp_path, refusals):
    publish(store, tmp_path, "a", content="old")
    new = publish(store, tmp_path, "a", content="new")
    assert hits(store, "a") == ["new"]
    store.remove(new)
    assert list(new.path.parents[1].iterdir()) == leftovers(store.root) == []
    assert "unlink" in refusals


def test_notes_archives_and_messages_are_replaced(store, tmp_path, refusals):
    entry = publish(store, tmp_path, "a")
    for count in range(2):
        assert store.write_note("timing", "a", {"count": count}, local=False)
        assert write_archive(tmp_path / "cache.zip", [(entry, {})]) == [entry]
        messages.write(tmp_path / messages.RESULT, count)
    assert store.read_note("timing", "a", local=False) == {"count": 1}
    assert messages.read(tmp_path / messages.RESULT) == 1
    assert refusals.count("replace") >= 3


def test_scratch_is_removed(tmp_path, refusals):
    with Scratch(tmp_path) as scratch:
        write_files(scratch.path, files_of("draft"))
    assert os.listdir(tmp_path) == []
    assert "unlink" in refusals


def test_a_file_that_stays_open_is_waited_for_once(store, tmp_path, monkeypatch):
    entry = publish(store, tmp_path, "a")
    with (entry.path / "model.so").open("rb"):
        store.remove(entry)
        monkeypatch.setattr(patient_files.time, "sleep", lambda _: pytest.fail("it waited again"))
        assert hits(store, "a") == []
        assert os.listdir(entry.path) == ["model.so"]
    store.sweep()
    assert not entry.path.parent.exists()
