"""Times all that Kiln does around an artifact in one region call: checks, guards and weight gathering.

Real blocks get real artifacts. For "alone" their programs only hand back the last result. For "between kernels" they
run, which leaves the processor's caches cold as in a real step, and their time is taken off.
Prints microseconds by block, as JSON.
"""

import importlib
import json
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from locations import PACK_ROOT, comfyui_path

_ROUNDS, _CALLS = 60, 100


def _blocks() -> dict[str, tuple[Any, tuple[Any, ...], dict[str, Any]]]:
    """Narrow, since their width makes no difference to the checks, and Flux's results are copied back."""
    from comfy.ldm.flux.layers import DoubleStreamBlock, SingleStreamBlock
    from comfy.ldm.modules.attention import BasicTransformerBlock, SpatialTransformer
    from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock
    from comfy.ops import disable_weight_init as ops

    options = {"transformer_options": {"block": ("input", 1), "block_index": 0, "cond_or_uncond": [1, 0]}}
    tokens, vector = torch.randn(1, 8, 128), torch.randn(1, 128)
    flux = {"vec": vector, **options}
    return {
        "ResBlock": (ResBlock(128, 128, 0.0, operations=ops), (torch.randn(1, 128, 4, 4), vector), {}),
        "BasicTransformerBlock": (
            BasicTransformerBlock(128, 2, 64, context_dim=128, operations=ops),
            (tokens,),
            {"context": tokens.clone(), **options},
        ),
        "SpatialTransformer": (
            SpatialTransformer(128, 2, 64, context_dim=128, use_checkpoint=False, operations=ops),
            (torch.randn(1, 128, 4, 4), tokens.clone(), dict(options["transformer_options"])),
            {},
        ),
        "SingleStreamBlock": (
            SingleStreamBlock(128, 2, operations=ops),
            (tokens.clone(),),
            {"pe": torch.randn(1, 1, 8, 32, 2, 2), **flux},
        ),
        "DoubleStreamBlock": (
            DoubleStreamBlock(128, 2, 4.0, qkv_bias=True, operations=ops),
            (),
            {"img": tokens.clone(), "txt": tokens.clone(), "pe": torch.randn(1, 1, 16, 32, 2, 2), **flux},
        ),
    }


class _TimedProgram:
    def __init__(self, program: Any) -> None:
        self._program, self._outputs = program, None
        self.repeats_result, self.seconds = False, 0.0

    def __call__(self, inputs: list[torch.Tensor]) -> Any:
        if not self.repeats_result:
            started = time.perf_counter()
            self._outputs = self._program(inputs)
            self.seconds = time.perf_counter() - started
        return self._outputs


def _microseconds(engine: Any, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, float]:
    node = importlib.import_module("comfyui_kiln.runtime.options").NodeOptions("inductor", "wait", "error")
    for weight in block.parameters():
        weight.normal_(std=0.02)
    model = torch.nn.ModuleList([block.eval()])
    run = engine.start_run(importlib.import_module("comfyui_kiln.runtime.subjects").MODEL, node, model)
    figures = {}

    def own_seconds(program: _TimedProgram) -> float:
        program.seconds, started = 0.0, time.perf_counter()
        block.forward(*args, **kwargs)
        return time.perf_counter() - started - program.seconds

    def step() -> None:
        block(*args, **kwargs)
        (artifact,) = {tally.plan.artifact for tally in run.dispatch.step.compiled}
        program = artifact.program = _TimedProgram(artifact.program)
        for name in ("between kernels", "alone"):
            program.repeats_result = name == "alone"
            rounds = [statistics.median(own_seconds(program) for _ in range(_CALLS)) for _ in range(_ROUNDS)]
            # Other work on the machine only ever adds time.
            figures[name] = min(rounds) * 1e6

    run.run_step(model, step)
    run.finish()
    return figures


def main() -> None:
    sys.path.insert(0, str(comfyui_path()))
    runpy.run_path(str(PACK_ROOT / "__main__.py"))["_import_pack"]()
    from comfy.cli_args import args

    args.cpu = True
    # A second thread would spin beside the one that is timed.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="kiln-dispatch-") as home, torch.inference_mode():
        engine = importlib.import_module("comfyui_kiln.runtime.engine").Engine(Path(home))
        print(json.dumps({name: _microseconds(engine, *call) for name, call in _blocks().items()}))
        engine.close()


if __name__ == "__main__":
    main()
