"""The worker's half of the IREE backend."""

from ..interface import Build, Handle
from .compiler import compile_module
from .cpu.lowering import DECOMPOSITIONS
from .decompositions import decompose
from .importer import import_graph
from .targets import find_target

_SOURCE_FILE = "graph.mlir"
_MODULE_FILE = "module.vmfb"


def build(job: Build) -> Handle:
    target = find_target(job.inputs[0].device, job.target)
    job.on_stage("import")
    # The source stays in the artifact: the printed command line needs it, and it holds no weights.
    source = job.folder / _SOURCE_FILE
    source.write_text(import_graph(decompose(job.program, DECOMPOSITIONS if job.recipe == "kernels" else {})), encoding="utf-8")
    job.on_stage("compile")
    compile_module(source, job.folder / _MODULE_FILE, [*target.compiler_flags(), *job.flags], job.on_stage)
    return {"module": _MODULE_FILE, "driver": target.driver}
