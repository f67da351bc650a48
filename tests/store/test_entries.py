"""Keys, publishing, eviction and paths, within one process."""

import os
import shutil
import sys
import time

import pytest

from comfyui_kiln.store import FORMAT_VERSION, Key, Store, StoreError
from store.samples import ROOMY, files_of, hits, key_of, leftovers, publish, read_files, write_files


def test_a_key_depends_on_its_parts_and_not_on_their_order():
    key = Key({"a": "1", "b": "2"})
    assert (key, key.digest) == (Key({"b": "2", "a": "1"}), Key({"b": "2", "a": "1"}).digest)
    others = [{"a": "2", "b": "1"}, {"a": "12", "b": ""}, {"a": "1"}, {"a": "1", "b": "2", "c": ""}]
    assert len({key.digest, *(Key(parts).digest for parts in others)}) == 5


def test_a_key_names_what_changed():
    old, new = Key({"torch": "2.13", "text": "77", "gone": "x"}), Key({"torch": "2.13", "text": "154", "new": "y"})
    assert new.differences(old) == {"text": ("77", "154"), "gone": ("x", None), "new": (None, "y")}


def test_a_key_refuses_what_is_not_text():
    with pytest.raises(TypeError, match="batch"):
        Key({"batch": 2})


def test_reading_an_empty_cache_creates_nothing(store):
    store.sweep()
    assert (store.lookup(key_of("a")), store.keys(), store.size_bytes()) == ([], [], 0)
    assert not store.root.exists()


def test_a_published_entry_is_found_after_the_cache_moved(store, tmp_path):
    entry = publish(store, tmp_path, "a")
    assert store.lookup(key_of("a")) == [entry]
    assert (hits(store, "b"), leftovers(store.root), store.writable()) == ([], [], True)
    assert hits(Store(store.root.rename(tmp_path / "moved"), ROOMY), "a") == ["a"]


def test_variants_stand_side_by_side_and_replace_only_themselves(store, tmp_path):
    first = publish(store, tmp_path, "a", content="old", variant="small")
    publish(store, tmp_path, "a", content="other", variant="large")
    latest = publish(store, tmp_path, "a", content="new", variant="small")
    assert hits(store, "a") == ["new", "other"]
    store.remove(first)
    assert hits(store, "a") == ["new", "other"]
    store.remove(latest)
    assert hits(store, "a") == ["other"]


def test_a_replaced_entry_does_not_come_back_when_its_successor_is_removed(store, tmp_path):
    old = publish(store, tmp_path, "a", content="old").path.parent
    kept = shutil.copytree(old, tmp_path / "kept")
    new = publish(store, tmp_path, "a", content="new")
    kept.rename(old)
    store.remove(new)
    assert hits(store, "a") == []


def test_keys_are_listed_latest_first(store, tmp_path):
    for name, variant in [("a", "1"), ("b", "1"), ("a", "2")]:
        publish(store, tmp_path, name, variant=variant)
    assert store.keys() == [key_of("a"), key_of("b")]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_an_entry_keeps_the_executable_bit_and_no_link(store, tmp_path):
    source = write_files(tmp_path / "source", {"tool": b"#!"})
    (source / "tool").chmod(0o755)
    (source / "link").symlink_to(source / "tool")
    entry = store.publish(key_of("a"), "", source, {})
    shutil.rmtree(source)
    assert read_files(entry.path) == {"tool": b"#!", "link": b"#!"}
    assert os.access(entry.path / "tool", os.X_OK)


@pytest.mark.parametrize(("source", "meta"), [("missing", {}), ("source", {"not JSON": object()})])
def test_a_refused_publish_leaves_the_earlier_entry_and_nothing_else(store, tmp_path, source, meta):
    publish(store, tmp_path, "a")
    write_files(tmp_path / "source", files_of("new"))
    with pytest.raises(StoreError) as refusal:
        store.publish(key_of("a"), "any", tmp_path / source, meta)
    assert (refusal.value.disk_full, hits(store, "a"), leftovers(store.root)) == (False, ["a"], [])


def test_the_least_recently_used_entry_goes_first(tmp_path):
    store = Store(tmp_path / "cache", 35_000)
    for name in "abc":
        publish(store, tmp_path, name, size=10_000)
    time.sleep(0.05)  # File times are coarse.
    store.lookup(key_of("a"))
    publish(store, tmp_path, "d", size=10_000)
    assert [name for name in "abcd" if hits(store, name)] == ["a", "c", "d"]
    assert store.size_bytes() == sum(map(len, read_files(store.root).values())) <= 35_000


def test_an_entry_larger_than_the_cap_is_kept_alone(tmp_path):
    store = Store(tmp_path / "cache", 5000)
    publish(store, tmp_path, "small")
    publish(store, tmp_path, "large", size=10_000)
    assert (hits(store, "small"), hits(store, "large")) == ([], ["large"])


def test_other_files_and_formats_in_the_cache_folder_are_left_alone(tmp_path):
    foreign = {"settings.toml": b"mine", f"v{FORMAT_VERSION + 1}/entries/{'0' * 16}-{'0' * 8}/f/x": b"newer"}
    store = Store(write_files(tmp_path / "cache", foreign), 1)
    publish(store, tmp_path, "a")
    store.sweep()
    assert foreign.items() <= read_files(store.root).items()


def test_no_path_is_long_whatever_the_names(store, tmp_path):
    """Windows allows 259 characters, and the cache folder needs most of them."""
    long, lengths = 'x/\\:*?"<>|' * 100, []

    def measure(frame, event, argument):
        if event == "c_return" and argument in (os.mkdir, os.open, open, os.rename, os.replace):
            lengths.extend(len(str(path.relative_to(store.root))) for path in store.root.rglob("*"))

    sys.setprofile(measure)
    try:
        with store.claim(key_of(long)):
            publish(store, tmp_path, long, variant=long)
            assert store.write_note(long, long, {}, local=True)
    finally:
        sys.setprofile(None)
    assert 50 < max(lengths) <= 80


AWKWARD_NAMES = ["with space", "Zoë 模型 🔥", "[a-z] {0} %s", "it's & $HOME; `x` (1)", "-rf", "x" * 120]
if sys.platform == "linux":
    AWKWARD_NAMES += ['line\nbreak "*?\\', os.fsdecode(b"latin-1 \xe9")]


@pytest.mark.parametrize("name", AWKWARD_NAMES, ids=range(len(AWKWARD_NAMES)))
def test_any_folder_name(tmp_path, name):
    store = Store(tmp_path / name / "cache", ROOMY)
    with store.claim(key_of(name)) as claim:
        assert claim.held
        publish(store, tmp_path / name, name, content="a")
    assert store.write_note(name, name, {"name": name}, local=False)
    store.sweep()
    assert hits(store, name) == ["a"]
    assert store.notes(name, local=False) == {name: {"name": name}}


def test_a_listing_follows_use_and_is_none_itself(store, tmp_path):
    entries = [publish(store, tmp_path, name) for name in "ab"]
    for entry, used in zip(entries, (2000, 1000), strict=True):
        os.utime(entry.path.parent / "manifest.json", (used, used))
    for _ in range(2):
        assert [(listed.entry, listed.last_used) for listed in store.listing()] == [
            (entries[0], 2000),
            (entries[1], 1000),
        ]
    store.lookup(key_of("b"))
    assert [listed.entry for listed in store.listing()] == entries[::-1]
    assert sum(listed.size_bytes for listed in store.listing()) == store.size_bytes()


def test_clearing_deletes_the_entries_and_nothing_else(store, tmp_path):
    for name in "ab":
        publish(store, tmp_path, name)
    (store.root / "settings.json").write_text("{}")
    store.write_note("failed", "a", {"kind": "crash"}, local=True)
    assert (store.clear(), store.clear(), hits(store, "a")) == (2, 0, [])
    assert (store.root / "settings.json").exists() and store.read_note("failed", "a", local=True)
