"""Random faults at random moments. KILN_SOAK_FAULTS sets how many, and KILN_SOAK_SEED which."""

import os
import random
import threading
from collections import Counter

import psutil
import pytest

if os.name != "posix":
    pytest.skip("the faults are POSIX signals", allow_module_level=True)

from comfyui_kiln.store import sweep_scratch
from soak.faults import FAULTS, Turn
from soak.server import CACHE_BYTES, obtain, open_store
from store.samples import hits, leftovers
from watchdog.processes import open_descriptors, survivors, wait_until

COUNT = int(os.environ.get("KILN_SOAK_FAULTS", len(FAULTS)))
SEED = int(os.environ.get("KILN_SOAK_SEED", 0))
# A little longer than an undisturbed build.
LATEST_MOMENT_S = 0.35


def schedule():
    """Shuffled decks, so that even the short run has every fault."""
    generator = random.Random(SEED)
    faults = []
    while len(faults) < COUNT:
        faults += generator.sample(FAULTS, len(FAULTS))
    return faults[:COUNT]


def test_soak(tmp_path):
    store, tally = open_store(tmp_path), Counter()
    descriptors, threads, children = open_descriptors(), set(threading.enumerate()), set(psutil.Process().children())
    assert obtain(tmp_path, "first") == "done"
    for number, fault in enumerate(schedule()):
        generator, name = random.Random(f"{SEED} {number}"), f"block {number}"
        moment_s = generator.uniform(0, LATEST_MOMENT_S)
        print(f"seed {SEED}, turn {number}: {fault.__name__} at {moment_s:.3f} s")
        result = fault(Turn(tmp_path, name, moment_s, generator))
        tally[fault.__name__, result] += 1

        if result not in ("done", "hit"):
            assert hits(store, name) == []
        elif fault.__name__ != "damaged_file":
            assert hits(store, name) == [name]
        for key in store.keys():  # noqa: SIM118
            assert hits(store, key.parts["region"]) in ([], [key.parts["region"]])
        assert survivors(tmp_path) == []
        assert set(psutil.Process().children()) <= children
        assert set(threading.enumerate()) <= threads
        sweep_scratch(tmp_path / "scratch")
        assert list(tmp_path.glob("scratch/*")) == []
        # The lock of a dead holder on another host goes only after its silence.
        wait_until(lambda: store.sweep() or not leftovers(store.root))

    assert [obtain(tmp_path, "last"), obtain(tmp_path, "last")] == ["done", "hit"]
    assert store.size_bytes() <= CACHE_BYTES
    assert open_descriptors() <= descriptors
    print(*(f"{count:4} {fault}: {result}" for (fault, result), count in sorted(tally.items())), sep="\n")
