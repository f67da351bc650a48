import json
import os
import time
import zipfile

import pytest
import torch

from comfyui_kiln.backends.source import source_digest
from comfyui_kiln.runtime.artifacts.cache import GB, Cache
from comfyui_kiln.runtime.artifacts.history import History
from comfyui_kiln.runtime.failure import Failure
from comfyui_kiln.runtime.settings import Settings, load_settings
from comfyui_kiln.store import Key, Store
from comfyui_kiln.store.archive import INDEX, record_checksum
from store.samples import ROOMY, hits, key_of, publish

DAY_S = 24 * 3600


def ledger_of(store):
    return History(Cache(Settings(), store.root, store.root))


def regions(answer):
    return [entry["key"]["region"] for entry in json.loads(answer)["entries"]]


@pytest.fixture
def store(tmp_path):
    """It holds "new", "middle" and "old", last used 1, 5 and 9 days ago."""
    store = Store(tmp_path / "cache", ROOMY)
    for name, days in (("middle", 5), ("new", 1), ("old", 9)):
        entry = publish(store, tmp_path / "sources", name, size=100_000)
        os.utime(entry.path.parent / "manifest.json", (time.time() - days * DAY_S,) * 2)
    return store


@pytest.fixture
def second(kiln, store, tmp_path, monkeypatch):
    """An empty cache that the commands now use, after `store` went into out.zip."""
    (timed,) = (listed.entry for listed in store.listing() if listed.entry.key == key_of("new"))
    ledger_of(store).note_speedup(timed, 1.5)
    assert kiln("cache", "export", "out.zip")[0] == 0
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "second"))
    return Store(tmp_path / "second", ROOMY)


def test_list_shows_the_latest_used_first_and_is_no_use(kiln, store):
    before = store.listing()
    code, answer, _ = kiln("cache", "list", "--json")
    assert (code, regions(answer)) == (0, ["new", "middle", "old"])
    assert json.loads(answer)["size_bytes"] == store.size_bytes()
    assert [line.split()[0] for line in kiln("cache", "list")[1].splitlines()] == [
        "REGION",
        "new",
        "middle",
        "old",
        "3",
    ]
    assert store.listing() == before


def test_list_creates_no_cache(kiln, tmp_path):
    assert regions(kiln("cache", "list", "--json")[1]) == []
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("options", "gone"),
    [
        ([], []),
        (["--max-gb", 250_000 / GB], ["old"]),
        (["--unused-days", 3], ["middle", "old"]),
        (["--max-gb", 0], ["new", "middle", "old"]),
    ],
)
def test_prune_deletes_what_its_dry_run_names(kiln, store, options, gone):
    assert regions(kiln("cache", "prune", "--json", "--dry-run", *options)[1]) == gone
    assert len(store.listing()) == 3
    assert regions(kiln("cache", "prune", "--json", *options)[1]) == gone
    assert [name for name in ("new", "middle", "old") if not hits(store, name)] == gone


@pytest.mark.parametrize("command", [["clear"], ["prune", "--max-gb", 0]], ids=str)
def test_emptying_the_cache_takes_the_choices_of_kernels_too(kiln, store, command):
    ledger_of(store).note_chosen_kernel("a range", "flash")
    assert kiln("cache", "prune")[0] == 0
    assert ledger_of(store).chosen_kernel("a range") == "flash"
    code, text, _ = kiln("cache", *command)
    assert (code, store.listing(), ledger_of(store).chosen_kernel("a range")) == (0, [], None)
    assert "Deleted 3 entries" in text


@pytest.mark.parametrize("size", ["-1", "nan", "2GB", "1e300"])
def test_prune_refuses_a_size_that_is_none(kiln, store, size):
    code, _, complaint = kiln("cache", "prune", f"--max-gb={size}")
    assert (code, len(store.listing())) == (2, 3)
    assert "must be a number" in complaint


@pytest.mark.parametrize("command", [["prune"], ["prune", "--max-gb", 0], ["clear"], ["import", "out.zip"]], ids=str)
def test_nothing_is_deleted_while_the_settings_cannot_be_read(kiln, store, tmp_path, monkeypatch, command):
    assert kiln("cache", "export", "out.zip")[0] == 0
    (tmp_path / "settings.json").write_text('{"cache_gb": 100,}')
    monkeypatch.setenv("KILN_SETTINGS", str(tmp_path / "settings.json"))
    code, answer, _ = kiln("cache", *command, "--json")
    assert (code, len(store.listing())) == (2, 3)
    assert "settings.json was not used: line 1" in json.loads(answer)["error"]


@pytest.mark.parametrize(("text", "left"), [("{}", 1), ("{,}", 2)])
def test_a_server_evicts_only_if_it_could_read_its_settings(tmp_path, text, left):
    (tmp_path / "settings.json").write_text(text)
    own = Cache(load_settings(tmp_path, {"KILN_CACHE_GB": "0.001"}), tmp_path, tmp_path).own
    for name in "ab":
        publish(own, tmp_path / "sources", name, size=700_000)
    assert len(own.listing()) == left


def test_a_server_starts_though_no_folder_takes_a_file(tmp_path):
    (blocked := tmp_path / "file").touch()
    settings = Settings()
    assert Cache(settings, blocked / "cache", blocked / "temp").lookup(key_of("new")) == []
    assert "cannot be written" in settings.problems[0]


def test_an_entry_that_is_cut_after_its_lookup_is_never_handed_to_a_loader(store, tmp_path, caplog):
    cache = Cache(Settings(), store.root, tmp_path)
    (entry,) = cache.lookup(key_of("new"))
    cache.own.copy_out(entry, tmp_path / "whole")
    os.truncate(entry.path / "model.so", 100)
    with pytest.raises(FileNotFoundError):
        cache.own.copy_out(entry, tmp_path / "cut")
    assert (tmp_path / "whole" / "model.so").stat().st_size == 100_000
    assert not entry.seems_present() and f"{entry.path / 'model.so'} has the wrong size" in caplog.text


def test_import_names_an_archive_that_lacks_its_beginning(kiln, second, tmp_path):
    (tmp_path / "end.zip").write_bytes((tmp_path / "out.zip").read_bytes()[1000:])
    code, _, complaint = kiln("cache", "import", "end.zip")
    assert (code, second.listing()) == (2, [])
    assert "end.zip: its beginning is missing" in complaint


def test_import_brings_entries_and_timings_and_warns(kiln, second):
    code, answer, warning = kiln("cache", "import", "out.zip", "--json")
    assert (code, json.loads(answer)["imported"]) == (0, 3)
    assert "machine code" in warning
    assert [hits(second, name) for name in ("new", "middle", "old")] == [["new"], ["middle"], ["old"]]
    assert [ledger_of(second).speedup(*second.lookup(key_of(name))) for name in ("new", "old")] == [1.5, None]


def test_a_second_import_keeps_what_this_machine_has_learnt(kiln, second):
    kiln("cache", "import", "out.zip")
    (entry,) = second.lookup(key_of("new"))
    ledger_of(second).note_speedup(entry, 0.8)
    answer = json.loads(kiln("cache", "import", "out.zip", "--json")[1])
    assert (answer["imported"], answer["present"]) == (0, 3)
    assert (second.lookup(key_of("new")), ledger_of(second).speedup(entry)) == ([entry], 0.8)


def test_export_leaves_out_damaged_and_rejected_entries(kiln, store):
    new, middle, _ = (listed.entry for listed in store.listing())
    (new.path / "model.so").write_bytes(bytes(100_000))
    ledger_of(store).reject(middle.id, Failure("mismatch", "test", "middle", "verify", "wrong"))
    answer = json.loads(kiln("cache", "export", "out.zip", "--json")[1])
    assert (answer["exported"], answer["left_out"]) == (1, 2)
    with zipfile.ZipFile("out.zip") as archive:
        assert regions(archive.read(INDEX)) == ["old"]


def test_export_of_an_empty_cache_fails(kiln, tmp_path):
    code, answer, _ = kiln("cache", "export", "out.zip", "--json")
    assert code == 1 and "empty" in json.loads(answer)["error"]
    assert not (tmp_path / "out.zip").exists()


def rewrite(record, **fields):
    record.update(fields)
    record["sha256"] = record_checksum(record)


def repack(change):
    """Write changed.zip, after `change(members, index)`."""
    with zipfile.ZipFile("out.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(members.pop(INDEX))
    change(members, index)
    with zipfile.ZipFile("changed.zip", "w") as archive:
        for name, content in {INDEX: json.dumps(index), **members}.items():
            archive.writestr(name, content)
    return "changed.zip"


@pytest.mark.parametrize(
    "name", ["../out", "a/../../../out", "/out", "C:/out", "..\\out", "a:stream", "NUL.txt", "a/.. /b", ""]
)
def test_import_refuses_a_path_that_could_leave_the_cache(kiln, second, name):
    def rename(members, index):
        files = index["entries"][2]["files"]
        files[name] = files.pop("model.so")
        rewrite(index["entries"][2])
        members[f"2/{name}"] = members.pop("2/model.so")

    code, _, complaint = kiln("cache", "import", repack(rename))
    assert (code, second.listing()) == (2, [])
    assert "could lead out of the cache" in complaint


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda members, index: members.update({"2/model.so": bytes(100_000)}), "2/model.so in it fails its checksum"),
        (lambda members, index: members.update({"2/empty": bytes(10**6)}), "2/empty in it has the wrong size"),
        (lambda members, index: members.pop("2/model.so"), "2/model.so"),
        (lambda members, index: members.update({INDEX: b"{"}), f"{INDEX} is damaged"),
        (lambda members, index: index.update(format=2), "format 2"),
        (lambda members, index: index["entries"][2].pop("files"), "'files'"),
        (lambda members, index: index["entries"][2]["meta"].update(size=1), "entry 2 in it fails its checksum"),
        (lambda members, index: index["entries"][2].update(meta=None), '"meta" of entry 2'),
        (lambda members, index: index["entries"][2]["files"]["empty"].update(size=-(10**9)), "valid size"),
        (lambda members, index: rewrite(index["entries"][2], notes={"speedup": "fast"}), "'fast' as a speed-up"),
    ],
)
def test_import_takes_nothing_from_a_damaged_archive(kiln, second, change, cause):
    code, _, complaint = kiln("cache", "import", repack(change))
    assert (code, second.listing()) == (2, [])
    assert cause in complaint


def test_no_cut_or_flipped_byte_gets_wrong_content_in(kiln, second, tmp_path):
    whole = (tmp_path / "out.zip").read_bytes()
    # The index and zip's own directory are at the end.
    for position in (0, 30, 50_000, *range(len(whole) - 1400, len(whole), 61)):
        flipped = whole[:position] + bytes([whole[position] ^ 0x5A]) + whole[position + 1 :]
        for damaged in (whole[:position], flipped):
            (tmp_path / "damaged.zip").write_bytes(damaged)
            code, _, _ = kiln("cache", "import", "damaged.zip")
            found = [name for name in ("new", "middle", "old") if hits(second, name)]
            assert (code, len(found)) in ((0, 3), (2, 0))
            second.clear()


def test_import_refuses_more_than_the_stated_size(kiln, second):
    code, _, complaint = kiln("cache", "import", "out.zip", "--max-gb", 200_000 / GB)
    assert (code, second.listing()) == (2, [])
    assert "the limit is 200,000" in complaint and "--max-gb" in complaint


def test_import_fails_if_the_cache_cannot_hold_it(kiln, second, tmp_path, monkeypatch):
    large = Store(tmp_path / "large", ROOMY)
    for name in "ab":
        publish(large, tmp_path / "sources", name, size=700_000)
    monkeypatch.setenv("KILN_CACHE_DIR", str(large.root))
    kiln("cache", "export", "large.zip")
    monkeypatch.setenv("KILN_CACHE_DIR", str(second.root))
    monkeypatch.setenv("KILN_CACHE_GB", "0.001")
    assert kiln("cache", "import", "large.zip")[0] == 2
    code, _, complaint = kiln("cache", "import", "large.zip", "--max-gb", 1)
    assert code == 1 and "1 of the archive's 2 entries do not fit" in complaint


def test_retry_forgets_a_rejection_and_deletes_its_artifact(kiln, store):
    history, rejected = ledger_of(store), store.listing()[0].entry
    history.reject(rejected.id, Failure("crash", "test", "new", "run", "it died"))
    before = history.last_retry()
    assert json.loads(kiln("retry", "--json")[1]) == {"forgotten": 1}
    assert (hits(store, "new"), hits(store, "old"), history.rejection(rejected)) == ([], ["old"], None)
    assert history.last_retry() != before


def test_list_marks_what_another_kiln_or_torch_built(kiln, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    now = {"backend": "inductor", "inductor backend": source_digest("inductor"), "torch": str(torch.__version__)}
    for region, changes in {"fresh": {}, "kiln": {"inductor backend": "0"}, "torch": {"torch": "2.1.0"}}.items():
        Store(tmp_path / "cache", ROOMY).publish(Key({**now, **changes, "region": region}), "any", folder, {})
    listed = json.loads(kiln("cache", "list", "--json")[1])["entries"]
    stale = {entry["key"]["region"]: entry["stale"] for entry in listed}
    assert stale == {"fresh": None, "kiln": "built by another Kiln", "torch": "built for torch 2.1.0"}
    assert "built for torch 2.1.0" in kiln("cache", "list")[1]


def test_export_leaves_out_what_names_the_home_folder(kiln, store, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "anna"))
    (folder := tmp_path / "built").mkdir()
    (folder / "model.pt2").write_bytes(b"\0" + os.fsencode(tmp_path / "anna" / "include") + b"\0")
    store.publish(key_of("private"), "any", folder, {})
    assert "Wrote 3 entries" in (answer := kiln("cache", "export", "out.zip")[1]) and "--with-paths" in answer
    assert "Wrote 4 entries" in kiln("cache", "export", "out.zip", "--with-paths")[1]
