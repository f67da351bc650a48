"""Stands in for a version number of a backend's kernels and rewrites, which someone would forget to raise."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_digest(backend: str) -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).with_name(backend).rglob("*")):
        if path.suffix in (".py", ".h", ".cpp"):
            digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:16]
