"""The notes that say which kernel was timed fastest belong to no entry, and must not pile up."""

import os
import time

from comfyui_kiln.store import KERNEL_CHOICES, Store, machine_id
from store.samples import hits, publish

DAY_S = 24 * 3600


def age(paths, days):
    for path in paths:
        os.utime(path, (time.time() - days * DAY_S,) * 2)


def note(store, *names, kind=KERNEL_CHOICES):
    for name in names:
        assert store.write_note(kind, name, {"kernel": "flash"}, local=True)


def test_an_eviction_takes_the_choices_that_were_unused_for_as_long(tmp_path):
    store = Store(tmp_path / "cache", 150_000)
    note(store, "stale", "read since")
    note(store, "another kind", kind="failed")
    age(store.root.glob("v1/notes/*/*"), 9)
    age([publish(store, tmp_path, "old", size=100_000).path.parent / "manifest.json"], 5)
    assert len(store.notes(KERNEL_CHOICES, local=True)) == 2
    assert store.read_note(KERNEL_CHOICES, "read since", local=True)
    note(store, "new")

    publish(store, tmp_path, "new", size=100_000)
    assert not hits(store, "old")
    assert set(store.notes(KERNEL_CHOICES, local=True)) == {"read since", "new"}
    assert set(store.notes("failed", local=True)) == {"another kind"}


def test_clearing_takes_the_choices_of_every_machine_and_no_other_note(store):
    # Earlier versions named a note after the exact sizes.
    earlier = "NVIDIA GeForce RTX 4070, torch 2.14.1, (torch.Size([2, 8, 4096, 40]), torch.Size([2, 8, 77, 40]))"
    note(store, earlier, kind="attention")
    assert store.read_note(KERNEL_CHOICES, earlier, local=True) == {"kernel": "flash"}
    notes = store.root / "v1" / "notes"
    (notes / machine_id()).rename(notes / "another machine")
    note(store, "a range")
    note(store, "another kind", kind="failed")
    store.clear()
    assert len(list(notes.glob("*/*"))) == 1
    assert set(store.notes("failed", local=True)) == {"another kind"}
