"""Whatever happens to the files or to their writer, a lookup is a valid hit or a clean miss."""

import os
import shutil
from functools import partial

import pytest

from comfyui_kiln.store import FORMAT_VERSION, Store
from store.samples import ROOMY, hits, key_of, leftovers, publish, read_files
from watchdog.processes import can_mount, on_small_disk, with_mount


def flip_a_bit(path, position=None):
    data, before = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2 if position is None else position] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def become_a_folder(path):
    path.unlink()
    (path / "inside").mkdir(parents=True)


def become_a_file(path):
    shutil.rmtree(path)
    path.write_bytes(b"junk")


DAMAGES = {
    "flipped": flip_a_bit,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"\n"),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": os.unlink,
    "folder": become_a_folder,
}


@pytest.mark.parametrize("name", ["manifest.json", "f/model.so", "f/kernels/a.bin"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_a_miss_that_heals(store, tmp_path, damage, name):
    publish(store, tmp_path, "bystander")
    folder = publish(store, tmp_path, "a").path.parent
    assert hits(store, "a") == ["a"]
    DAMAGES[damage](folder / name)
    assert hits(store, "a") == []
    assert not folder.exists()
    publish(store, tmp_path, "a")
    assert (hits(store, "a"), hits(store, "bystander")) == (["a"], ["bystander"])


def test_every_byte_of_a_manifest_is_checked(store, tmp_path):
    manifest = publish(store, tmp_path, "a").path.parent / "manifest.json"
    for position in range(manifest.stat().st_size):
        flip_a_bit(manifest, position)
        assert store.keys() == []
        flip_a_bit(manifest, position)
    assert store.keys() == [key_of("a")]


def test_an_entry_under_another_keys_name_is_a_miss(store, tmp_path):
    folder = publish(store, tmp_path, "a").path.parent
    folder.rename(folder.with_name(f"{key_of('b').digest}-00000000"))
    assert hits(store, "b") == []


@pytest.mark.parametrize("name", ["", "entries", "tmp", "locks", "notes", "notes/shared", "entries/*", "entries/*/f"])
def test_a_file_in_the_place_of_a_folder_heals(store, tmp_path, name):
    def use():
        with store.claim(key_of("a")) as claim:
            assert claim.held
            publish(store, tmp_path, "a")
        assert store.write_note("timing", "a", {}, local=False)

    use()
    become_a_file(next(store.root.glob(f"v{FORMAT_VERSION}/{name}")))
    assert hits(store, "a") == (["a"] if name.startswith(("tmp", "locks", "notes")) else [])
    use()
    assert hits(store, "a") == ["a"]


@pytest.mark.parametrize("junk", ["", "not a holder"])
def test_junk_in_the_place_of_a_lock_blocks_nobody(store, junk):
    path = store.root / f"v{FORMAT_VERSION}" / "locks" / key_of("a").digest / junk
    path.parent.mkdir(parents=True)
    path.write_bytes(b"junk")
    with store.claim(key_of("a")) as claim:
        assert claim.held


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_note_is_absent_until_it_is_written_again(store, damage):
    store.write_note("timing", "a", {"s": 1}, local=False)
    DAMAGES[damage](next(store.root.rglob("*.json")))
    assert (store.read_note("timing", "a", local=False), store.notes("timing", local=False)) == (None, {})
    assert store.write_note("timing", "a", {"s": 2}, local=False)
    assert store.read_note("timing", "a", local=False) == {"s": 2}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("earlier", ["", "old"], ids=["first publish", "replacement"])
def test_the_writer_is_killed_at_every_step(peer, tmp_path, earlier):
    found = []
    for step in range(peer("die_at_each_step", earlier).result()):
        store = Store(tmp_path / str(step) / "cache", ROOMY)
        found.append(hits(store, "block"))
        with store.claim(key_of("block")) as claim:
            assert claim.held, step
        store.sweep()
        assert leftovers(store.root) == [], step
        assert store.size_bytes() == sum(map(len, read_files(store.root).values())), step
    switch = found.index(["new"])
    assert switch > 30
    assert found == [[earlier] if earlier else []] * switch + [["new"]] * (len(found) - switch)


def test_a_full_disk_is_named_and_costs_no_entry(store, peer):
    if not can_mount():
        pytest.skip("needs a mount namespace")
    store.root.mkdir()
    assert peer("overfill", wrap=partial(on_small_disk, store.root)).result() == {
        "refusal": {"disk_full": True, "names the cache": True},
        "hits": [["small"], [], ["later"]],
        "leftovers": 0,
    }


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("protection", ["permissions", "mount"])
def test_a_read_only_cache_serves_its_hits(store, peer, tmp_path, protection):
    if protection == "mount" and not can_mount():
        pytest.skip("needs a mount namespace")
    publish(store, tmp_path, "intact")
    flip_a_bit(publish(store, tmp_path, "damaged").path / "model.so")
    store.write_note("timing", "kept", {"s": 1}, local=False)
    peer("hold_claim", "new", "60").await_ready().die()
    before, wrap = read_files(store.root), list
    if protection == "mount":
        wrap = partial(with_mount, 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', store.root)
    else:
        for path in (store.root, *store.root.rglob("*")):
            path.chmod(0o555)
    assert peer("try_everything", wrap=wrap).result() == {
        "hits": [["intact"], []],
        "note": {"s": 1},
        "wrote note": False,
        "writable": False,
        "claim recorded": False,
        "refusal": {"disk_full": False, "names the cache": True},
    }
    assert read_files(store.root) == before
