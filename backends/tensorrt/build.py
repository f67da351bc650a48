"""The worker's half of the TensorRT backend."""

import torch

from ...contract.values import dtype_name
from ..interface import Build, Handle
from .gpu import describe_gpu, require_support, workspace_limit
from .keywords import DEFAULTS, parse_flags
from .lowering import lower, output_values
from .packages import describe_packages
from .ranges import choose_ranges
from .timing_cache import private_timings

_ENGINE_FILE = "model.engine"


def build(job: Build) -> Handle:
    device = job.inputs[0].device
    require_support(device, job.target)
    keywords = {**DEFAULTS, "workspace_size": workspace_limit(device), **parse_flags(job.flags)}

    job.on_stage("compile: lower")
    program = lower(job.program)
    ranges = choose_ranges(program)
    inputs = [f"kiln_input_{index}" for index in range(len(job.inputs))]
    outputs = {f"kiln_output_{index}": value.dtype for index, value in enumerate(output_values(program))}

    job.on_stage("compile: build the engine")
    valid_for = f"{describe_gpu(device)}; {describe_packages()}"
    with torch.cuda.device(device), private_timings(job.folder, valid_for) as timings:
        from .compiler import compile_engine

        keywords["timing_cache_path"] = str(timings)
        engine = compile_engine(program, job.inputs, ranges, inputs, list(outputs), keywords)
    (job.folder / _ENGINE_FILE).write_bytes(engine)
    return {
        "engine": _ENGINE_FILE,
        "inputs": inputs,
        "outputs": [[name, dtype_name(dtype)] for name, dtype in outputs.items()],
    }
