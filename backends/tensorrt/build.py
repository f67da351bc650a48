"""The worker's half of the TensorRT backend."""

import contextlib

import torch

from ...contract.card import describe_card, typical_card
from ...contract.values import dtype_name
from ..interface import Build, Handle
from .bindings import VARIES, Bindings
from .gpu import architecture, describe_gpu, workspace_limit
from .keywords import DEFAULTS, parse_flags
from .lowering import input_values, lower, on_host, output_values
from .packages import describe_packages, is_rtx
from .ranges import choose_ranges
from .timing_cache import private_timings

_ENGINE_FILE = "model.engine"


def build(job: Build) -> Handle:
    device = job.inputs[0].device
    card = job.card or (typical_card(job.target) if job.target else describe_card(device))
    # The RTX edition times no kernels that a limit could rule out, and would only refuse a long video's activations.
    keywords = {**DEFAULTS, "workspace_size": 0 if is_rtx() else workspace_limit(card), **parse_flags(job.flags)}

    job.on_stage("compile: lower")
    program = lower(job.program)
    ranges = choose_ranges(program)
    inputs: Bindings = {
        f"kiln_input_{index}": {
            "dtype": dtype_name(value.dtype),
            "smallest": list(shapes.smallest),
            "largest": list(shapes.largest),
        }
        for index, (value, shapes) in enumerate(zip(input_values(program), ranges, strict=True))
    }
    outputs: Bindings = {}
    for index, value in enumerate(output_values(program)):
        sizes = [size if isinstance(size, int) else VARIES for size in value.shape]
        outputs[f"kiln_output_{index}"] = {"dtype": dtype_name(value.dtype), "smallest": sizes, "largest": sizes}

    job.on_stage("compile: build the engine")
    with contextlib.ExitStack() as stack:
        if not is_rtx():
            stack.enter_context(torch.cuda.device(device))
            timings = private_timings(job.folder, f"{describe_gpu(device)}; {describe_packages()}")
            keywords["timing_cache_path"] = str(stack.enter_context(timings))
        from .compiler import compile_engine

        engine = compile_engine(on_host(program), ranges, inputs, outputs, keywords, architecture(card))
    (job.folder / _ENGINE_FILE).write_bytes(engine)
    return {"engine": _ENGINE_FILE, "inputs": list(inputs.items()), "outputs": list(outputs.items())}
