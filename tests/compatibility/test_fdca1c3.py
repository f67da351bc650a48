"""What release fdca1c3 left on users' disks still opens. README.md says how the files were made."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from comfyui_kiln.runtime.artifacts.cache import Cache
from comfyui_kiln.runtime.artifacts.history import Circumstances, History
from comfyui_kiln.runtime.settings import Settings, load_settings
from comfyui_kiln.store.identity import machine_id
from support.commands import kiln_command
from support.injection import entries

RELEASE = Path(__file__).parent / "fdca1c3"
TIMED, REJECTED, DECLINED = "17812eeb7a2a4972", "8747156637602f6a", "2d1467b5a9c9c71c"
SPEEDUP = 0.6735048152335723
REPRODUCER = "20261226-194547-WanAttentionBlock-bf48"
# A build that failed has no entry, so only its key's digest is left.
CRASHED = SimpleNamespace(digest="c98e4f330081c5a2")
WITH_GCC = Circumstances(600, 120, 17906506137, True, "g++ 102 1798314511894334294", "0.1.0")
WITH_IREE = replace(WITH_GCC, toolchain="iree-base-compiler 3.14.0, iree-base-runtime 3.14.0")


@pytest.fixture
def old_cache(tmp_path):
    cache = shutil.copytree(RELEASE / "cache", tmp_path / "old")
    (cache / "v1/notes/machine").rename(cache / "v1/notes" / machine_id())
    for entry in (cache / "v1/entries").iterdir():
        (entry / "f").mkdir(exist_ok=True)
    return cache


def kiln(cache, *arguments, code=0):
    done = kiln_command(*arguments, "--json", env={"KILN_CACHE_DIR": cache})
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout)


def history_of(cache):
    return History(Cache(Settings(), cache, cache.parent))


def intact(cache):
    """The entries that pass their checksums, by key."""
    return {entry.key.digest: entry for entry in entries(cache)}


def assert_holds_what_was_exported(cache, old_cache):
    imported, originals = intact(cache), intact(old_cache)
    assert imported.keys() == {TIMED, DECLINED}
    for key, entry in imported.items():
        assert (entry.variant, entry.meta) == (originals[key].variant, originals[key].meta)
    assert (imported[TIMED].path / "module.vmfb").read_bytes() == (originals[TIMED].path / "module.vmfb").read_bytes()
    assert history_of(cache).speedup(imported[TIMED]) == SPEEDUP


def test_the_settings_keep_their_values():
    settings = load_settings(RELEASE, {})
    assert settings.problems == []
    assert {name: value for name, (value, _) in settings.in_force().items() if name in settings.origins} == {
        "mode": "cache-only",
        "cache_dir": RELEASE / "cache",
        "cache_gb": 2.5,
        "temp_dir": RELEASE / "temp",
        "timeout_s": 900,
        "memory_gb": 8,
        "stall_s": 300,
        "turn_after_s": 0,
        "flags": {"iree": ["--iree-opt-level=O3"], "tensorrt": []},
        "recipe": {"inductor": "aoti"},
        "target": "gfx942",
    }


def test_every_entry_is_listed_and_intact(old_cache):
    listed = kiln(old_cache, "cache", "list")["entries"]
    assert {entry["id"].partition("-")[0]: (entry["key"]["region"], entry["recipe"]) for entry in listed} == {
        TIMED: ("Sequential", "plain"),
        REJECTED: ("Sequential", "plain"),
        DECLINED: ("WanAttentionBlock", None),
    }
    found = intact(old_cache)
    assert found.keys() == {TIMED, REJECTED, DECLINED}
    assert found[DECLINED].meta["declined"] == "this backend cannot call the attention function that was chosen"


def test_the_notes_are_remembered(old_cache):
    history, found = history_of(old_cache), intact(old_cache)
    assert history.speedup(found[TIMED]) == SPEEDUP
    assert history.rejection(found[TIMED]) is None
    assert "when the artifact was loaded (crash): ValueError" in history.rejection(found[REJECTED]).explain()
    assert "--iree-no-such-flag" in history.failure(found[TIMED].key, "tiled", WITH_IREE).explain()
    assert "segmentation fault" in history.failure(CRASHED, "wrapper", WITH_GCC).explain()
    assert history.failure(CRASHED, "wrapper", replace(WITH_GCC, toolchain="a newer one")) is None


def test_retry_forgets_the_failures_and_keeps_the_rest(old_cache):
    assert kiln(old_cache, "retry")["forgotten"] == 3
    history, found = history_of(old_cache), intact(old_cache)
    assert found.keys() == {TIMED, DECLINED}
    assert history.speedup(found[TIMED]) == SPEEDUP
    assert history.failure(found[TIMED].key, "tiled", WITH_IREE) is None
    assert history.failure(CRASHED, "wrapper", WITH_GCC) is None


def test_the_cache_is_exported_without_what_it_rejected(old_cache, tmp_path):
    answer = kiln(old_cache, "cache", "export", tmp_path / "new.zip")
    assert (answer["exported"], answer["left_out"]) == (2, 1)
    kiln(tmp_path / "new", "cache", "import", tmp_path / "new.zip")
    assert_holds_what_was_exported(tmp_path / "new", old_cache)


def test_the_archive_is_imported(old_cache, tmp_path):
    assert kiln(tmp_path / "new", "cache", "import", RELEASE / "archive.zip")["imported"] == 2
    assert_holds_what_was_exported(tmp_path / "new", old_cache)
    answer = kiln(old_cache, "cache", "import", RELEASE / "archive.zip")
    assert (answer["imported"], answer["present"]) == (0, 2)


def test_the_reproducer_fails_as_it_did(old_cache):
    """The compiler sees the bad flag only after the worker has rebuilt, run and exported ComfyUI's block."""
    answer = kiln(old_cache, "repro", REPRODUCER, code=1)
    assert (answer["kind"], answer["stage"], answer["recorded"]) == ("compiler", "compile", "compiler")
    assert "--iree-no-such-flag" in answer["cause"]
