"""The `aoti` recipe: an AOTInductor package of the graph as it was exported."""

import contextlib
import tempfile
from collections.abc import Iterator

import torch
import torch._inductor
from torch._inductor.runtime.cache_dir_utils import cache_dir, temporary_cache_dir

from ..interface import Build, Handle
from ..overflow import keep_overflows

_PACKAGE_FILE = "model.pt2"


@contextlib.contextmanager
def _cache_without_spaces() -> Iterator[None]:
    """AOTInductor puts paths on the compiler's command line unquoted."""
    if " " not in cache_dir():
        yield
        return
    with tempfile.TemporaryDirectory(prefix="kiln-aoti-") as folder:
        if " " in folder:
            raise ValueError(f"AOTInductor cannot build in {folder}; set TMPDIR to a path without spaces")
        with temporary_cache_dir(folder):
            yield


def build_aoti(job: Build) -> Handle:
    job.on_stage("compile")
    keep_overflows(job.program.graph_module)
    # A lowered precision may have changed the inputs since the export.
    job.program.example_inputs = tuple(job.inputs), {}
    with _cache_without_spaces():
        torch._inductor.aoti_compile_and_package(job.program, package_path=str(job.folder / _PACKAGE_FILE))
    return {"package": _PACKAGE_FILE}
