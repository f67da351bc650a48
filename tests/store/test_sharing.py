"""Several threads, processes, containers and hosts on one cache."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from comfyui_kiln.store import Scratch, Store, abandoned_scratch, sweep_scratch
from store.samples import ROOMY, hits, key_of, leftovers, publish, write_files
from watchdog.processes import open_descriptors, wait_until

NEARBY = ["here", "container"] if sys.platform == "linux" else ["here"]


def test_each_key_is_built_once(store, peer):
    names = list("abcdef")
    peers = [peer("build_missing", *names, place=place) for place in ("here", "here", "container", "host", "host")]
    for each in peers:
        each.await_ready()
    for each in peers:
        each.stdin.close()
    assert sorted(name for each in peers for name in each.result()) == names
    assert leftovers(store.root) == []


def test_one_thread_at_a_time_holds_a_claim(store):
    inside = threading.Lock()

    def take_turns(_):
        for _ in range(15):
            with wait_until(lambda: store.claim(key_of("a"))) as claim:
                assert claim.held and inside.acquire(blocking=False)
                time.sleep(0.001)
                inside.release()

    before, threads = open_descriptors(), set(threading.enumerate())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(take_turns, range(4)))
    assert open_descriptors() <= before
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("place", NEARBY)
def test_a_dead_holder_on_this_machine_is_replaced_at_once(store, peer, place):
    holder = peer("hold_claim", "a", "60", place=place).await_ready()
    store.sweep()
    assert store.claim(key_of("a")) is None
    with store.claim(key_of("b")) as other:
        assert other.held
    holder.die()
    with store.claim(key_of("a")) as claim:
        assert claim.held


def test_a_holder_on_another_host_is_trusted_while_its_heart_beats(tmp_path, peer):
    store = Store(tmp_path / "cache", ROOMY, claim_timeout_s=1)
    holder = peer("hold_claim", "a", "0.5", place="host").await_ready()
    (presence,) = store.root.glob("*/locks/*/*")
    until = time.monotonic() + 1.3
    while time.monotonic() < until:
        os.utime(presence, (0, 0))  # Its clock may be anywhere.
        assert store.claim(key_of("a")) is None
        time.sleep(0.05)
    holder.die()
    assert store.claim(key_of("a")) is None
    with wait_until(lambda: store.claim(key_of("a"))) as claim:
        assert claim.held


def test_a_frozen_holder_loses_its_claim_and_cannot_release_its_successors(tmp_path, peer):
    store = Store(tmp_path / "cache", ROOMY, claim_timeout_s=0.3)
    holder = peer("hold_claim", "a", "0.3").await_ready()
    psutil.Process(holder.pid).suspend()
    with wait_until(lambda: store.claim(key_of("a"))) as claim:
        psutil.Process(holder.pid).resume()
        assert holder.result() is False
        assert claim.held


def test_a_reader_never_sees_a_gap_while_others_replace(store, peer, tmp_path):
    publish(store, tmp_path, "a")
    store.write_note("timing", "a", {"count": 0, "again": 0}, local=False)
    writers = [peer("keep_replacing", "a", "25", place=place) for place in ("here", "host")]
    while any(writer.poll() is None for writer in writers):
        assert len(store.lookup(key_of("a"))) == 1
        note = store.read_note("timing", "a", local=False)
        assert note["count"] == note["again"]
    assert [writer.result() for writer in writers] == [None, None]
    assert len(hits(store, "a")) == 1


def test_a_local_note_stays_with_its_machine(store, peer):
    assert peer("write_note", "ours").result() == peer("write_note", "theirs", place="host").result() == [True, True]
    assert store.notes("failure", local=True) == {"ours": {"local": True}}
    assert store.notes("failure", local=False) == {"ours": {"local": False}, "theirs": {"local": False}}
    assert store.notes("timing", local=False) == {}
    store.delete_note("failure", "ours", local=True)
    assert store.read_note("failure", "ours", local=True) is None
    assert store.read_note("failure", "ours", local=False) == {"local": False}


@pytest.mark.parametrize("place", NEARBY)
def test_scratch_is_swept_only_after_its_owners_death(peer, tmp_path, place):
    parent = write_files(tmp_path / "scratch", {"kiln-00000000/not ours": b""})
    owner = peer("hold_scratch", place=place).await_ready()
    sweep_scratch(parent)
    assert (abandoned_scratch(parent), len(os.listdir(parent))) == ([], 3)
    owner.die()
    assert len(abandoned_scratch(parent)) == 1
    sweep_scratch(parent)
    assert os.listdir(parent) == ["kiln-00000000"]


def test_another_hosts_scratch_is_swept_after_days_of_silence(peer, tmp_path):
    parent = tmp_path / "scratch"
    peer("hold_scratch", place="host").await_ready().die()
    assert abandoned_scratch(parent) == []
    os.utime(next(parent.glob("*.owner")), (time.time() - 3 * 86400,) * 2)
    sweep_scratch(parent)
    assert os.listdir(parent) == []


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_removing_scratch_follows_no_link(tmp_path):
    precious = write_files(tmp_path / "models", {"checkpoint": b"weights"})
    with Scratch(tmp_path / "scratch") as scratch:
        (scratch.path / "link").symlink_to(precious)
    assert os.listdir(tmp_path / "scratch") == []
    assert (precious / "checkpoint").read_bytes() == b"weights"


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("place", ["here", "host"])
def test_a_dead_holder_that_cannot_be_put_out_blocks_nobody(store, peer, place):
    peer("hold_claim", "a", "60", place=place).await_ready().die()
    (lock,) = store.root.glob("*/locks/*")
    lock.chmod(0o555)  # As another user's lock would be.
    assert peer("gets_claim_in_time", "a").result() is True
