"""Artifacts whose right content follows from a name, so that any process can check any hit."""

import hashlib
import os

from comfyui_kiln.store import Key

ROOMY = 2**30


def key_of(name):
    return Key({"region": name, "backend": "test"})


def files_of(name, size=3000):
    return {"model.so": hashlib.shake_128(name.encode()).digest(size), "kernels/a.bin": name.encode(), "empty": b""}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read_files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def publish(store, sources, name, *, content=None, variant="any", size=3000):
    content = content or name
    folder = write_files(sources / os.urandom(4).hex(), files_of(content, size))
    return store.publish(key_of(name), variant, folder, {"content": content, "size": size})


def hits(store, name):
    """The content names of a key's entries, each checked against its files."""
    entries = store.lookup(key_of(name))
    for entry in entries:
        assert read_files(entry.path) == files_of(entry.meta["content"], entry.meta["size"])
    return [entry.meta["content"] for entry in entries]


def leftovers(root):
    return [path for folder in ("tmp", "locks") for path in root.glob(f"v*/{folder}/*")]
