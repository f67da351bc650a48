"""The `aoti` recipe: an AOTInductor package of the graph as it was exported."""

import torch
import torch._inductor

from ..interface import Build, Handle

_PACKAGE_FILE = "model.pt2"


def build_aoti(job: Build) -> Handle:
    job.on_stage("compile")
    torch._inductor.aoti_compile_and_package(job.program, package_path=str(job.folder / _PACKAGE_FILE))
    return {"package": _PACKAGE_FILE}
