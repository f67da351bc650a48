"""The work that a cache's size costs, counted in manifests read and names listed."""

import os
import time
from collections import Counter

import pytest

from comfyui_kiln.runtime.diagnostics.inventory import inventory
from comfyui_kiln.store import Store, catalogue
from comfyui_kiln.store.entry import Manifest
from store.samples import ROOMY, publish


@pytest.fixture
def work(monkeypatch):
    counts, read, list_folder = Counter(), Manifest.read, os.listdir

    def counted_read(folder):
        counts["manifests"] += 1
        return read(folder)

    def counted_list(folder):
        names = list_folder(folder)
        counts["names"] += len(names)
        return names

    monkeypatch.setattr(Manifest, "read", counted_read)
    monkeypatch.setattr(os, "listdir", counted_list)
    return counts


def test_import_and_prune_grow_linearly(kiln, tmp_path, monkeypatch, work):
    source, costs = Store(tmp_path / "cache", ROOMY), []
    for names in (range(10), range(10, 40)):
        for name in names:
            publish(source, tmp_path / "sources", str(name))
        monkeypatch.setenv("KILN_CACHE_DIR", str(source.root))
        kiln("cache", "export", "out.zip")
        monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / f"with {names.stop}"))
        work.clear()
        assert f"Imported {names.stop} entries" in kiln("cache", "import", "out.zip")[1]
        assert f"Deleted {names.stop} entries" in kiln("cache", "prune", "--max-gb", 0)[1]
        costs.append(work.copy())
    assert all(0 < costs[1][kind] <= 4 * costs[0][kind] for kind in ("manifests", "names"))


def test_an_overview_walks_nothing_and_still_follows_other_processes(tmp_path, monkeypatch, work):
    server, other = Store(tmp_path / "cache", ROOMY), Store(tmp_path / "cache", ROOMY)
    first = publish(other, tmp_path / "sources", "first")
    # Long ago, so that the next change moves the folder's time on any file system.
    os.utime(first.path.parents[1], (time.time() - 60,) * 2)
    server.sweep()
    work.clear()
    monkeypatch.setattr(catalogue, "_COARSEST_FILE_TIME_S", -1)
    assert inventory(server)["entries"] == 1
    assert work == {"names": 1}
    assert inventory(server)["entries"] == 1
    assert work == {"names": 1}

    publish(other, tmp_path / "sources", "second")
    other.remove(first)
    work.clear()
    found = inventory(server)
    assert work["manifests"] == 1
    assert ([row["region"] for row in found["regions"]], found["size_bytes"]) == (["second"], other.size_bytes())


def test_an_overview_sees_a_change_within_one_tick_of_the_file_systems_clock(tmp_path):
    store = Store(tmp_path / "cache", ROOMY)
    folder = publish(store, tmp_path / "sources", "first").path.parents[1]
    before = folder.stat().st_mtime_ns
    assert len(store.overview()) == 1
    publish(store, tmp_path / "sources", "second")
    os.utime(folder, ns=(before, before))
    assert len(store.overview()) == 2
