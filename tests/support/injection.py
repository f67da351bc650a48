"""Faults that real compilers and artifacts do not produce on demand."""

import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import psutil

from comfyui_kiln.store import Store

FAULTS = Path(__file__).parent / "faults"


class Faults:
    """A compiler and a worker that fail as told, for a server that is started with `env`."""

    def __init__(self, folder):
        self.folder = folder
        self.compiler = folder / "g++"
        self.env = {"CXX": self.compiler, "KILN_TEST_FAULT": folder / "fault", "PYTHONPATH": FAULTS}
        # Nothing may be left from an earlier build, or the compiler would not be called.
        self.env["KILN_INTERMEDIATES"] = ""
        self.install_compiler()
        self.set("")

    def install_compiler(self):
        command = shlex.join([sys.executable, "-I", "-S", str(FAULTS / "compiler.py")])
        self.compiler.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        self.compiler.chmod(0o755)

    def set(self, fault):
        (self.folder / "fault").write_text(fault)
        (self.folder / "spinning").write_text("")

    def spinning(self):
        """The ids of spinning compilers and their helpers."""
        return [int(pid) for pid in (self.folder / "spinning").read_text().split()]


def survivors(pids):
    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(lives, pids))


def _store(cache):
    return Store(cache, 1 << 40)


def entries(cache, region=None):
    store = _store(cache)
    keys = [key for key in Store.keys(store) if region in (None, key.parts["region"])]
    return [entry for key in keys for entry in store.lookup(key)]


def _as_tried(meta):
    """On a card a new entry would get a trial first, which finds the faults that are meant to reach the server."""
    return {name: value for name, value in meta.items() if name != "trial"}


def copy_cache(source, target, *, without=()):
    """Make `target` hold the artifacts of `source` under new ids, but for those of some regions."""
    for entry in entries(target):
        _store(target).remove(entry)
    for entry in entries(source):
        if entry.key.parts["region"] not in without:
            _store(target).publish(entry.key, entry.variant, entry.path, _as_tried(entry.meta))
    return target


def tamper(cache, region, body):
    """Republish a region's Inductor artifacts, checksums and all, with `body` run after each call.

    It sees `inputs`, the list `outputs` and the number of `calls` so far.
    """
    wrapper = f"""
right, count = call, [0]
def call(args):
    inputs = list(args)
    outputs = list(right(args))
    calls = count[0] = count[0] + 1
    {body}
    return outputs
"""
    found = [entry for entry in entries(cache, region) if entry.meta.get("recipe") == "wrapper"]
    assert found
    for entry in found:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(shutil.copytree(entry.path, Path(scratch, "artifact")))
            with (folder / "wrapper.py").open("a") as source:
                source.write(wrapper)
            _store(cache).publish(entry.key, entry.variant, folder, _as_tried(entry.meta))
