"""Builds, loads and runs on the stand-in GPU: rehearsal.py WHEEL FOLDER writes FOLDER/results.json.

It has a process to itself, as importing torch-tensorrt changes torch for good.
"""

import gc
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from support.pack import import_pack

import_pack()

import stand_in_gpu  # noqa: E402
from blocks import BLOCKS, Function  # noqa: E402

from comfyui_kiln.backends import Build  # noqa: E402
from comfyui_kiln.backends.tensorrt.backend import BACKEND, RECIPES  # noqa: E402
from comfyui_kiln.backends.tensorrt.build import build  # noqa: E402
from comfyui_kiln.contract.sizes import sizes_fit  # noqa: E402
from comfyui_kiln.worker.size_guards import size_guards  # noqa: E402
from comfyui_kiln.worker.stand_ins import StandIns  # noqa: E402

WHEEL, FOLDER = map(Path, sys.argv[1:])
CPU = torch.device("cpu")


def built(function, tensors, flags=(), varying=()):
    shapes = torch.export.ShapesCollection()
    for tensor, dimensions in zip(tensors, varying, strict=False):
        shapes[tensor] = dict.fromkeys(dimensions, torch.export.Dim.AUTO)
    with StandIns().installed():
        program = torch.export.export(function, tuple(tensors), dynamic_shapes=shapes, strict=False)
    folder = Path(tempfile.mkdtemp(dir=FOLDER))
    handle = json.loads(json.dumps(build(Build(program, tensors, "any", flags, folder, lambda stage: None))))
    assert os.listdir(folder) == [handle["engine"]]
    return folder, handle, program


def build_and_load(*arguments):
    folder, handle, program = built(*arguments)
    return BACKEND.load(folder, handle, CPU), program


def error_of(action):
    try:
        action()
    except Exception as error:
        return str(error)
    return None


def rehearse_block(name, dtype, recipe):
    function, weight_shapes, input_shapes = BLOCKS[name]

    def tensors_for(*sizes):
        return [(torch.randn(shape) / 4).to(dtype) for shape in (*input_shapes(*sizes), *weight_shapes)]

    pairs = zip(input_shapes(2, 12, 7), input_shapes(3, 13, 8), strict=True)
    varying = [[index for index in range(len(a)) if a[index] != b[index]] for a, b in pairs] if recipe.dynamic else []
    run, program = build_and_load(function, tensors_for(2, 12, 7), recipe.flags, varying)
    guards = size_guards(program, input_shapes(2, 12, 7))
    result = {"errors": [], "accepted": [], "guarded": []}
    for sizes in [(2, 12, 7), (4, 24, 14), (3, 3, 2), (5, 12, 7), (2, 25, 7), (2, 2, 7)]:
        tensors = tensors_for(*sizes)
        result["guarded"].append(sizes_fit(guards, input_shapes(*sizes)))
        result["accepted"].append(error_of(lambda tensors=tensors: run(list(tensors))) is None)
        if result["accepted"][-1]:
            for actual, expected in zip(run(list(tensors)), function(*tensors), strict=True):
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                result["errors"].append(float((actual - expected).float().norm() / expected.float().norm()))
    return result


def rehearse_calls():
    double = Function(lambda x: (x * 2,))
    run, _ = build_and_load(double, [torch.ones(4)], ["optimization_level=5", "disable_tf32=false"])
    settings = vars(stand_in_gpu.ENGINES[-1].settings)
    stand_in_gpu.EVENTS.clear()
    (first,) = run([torch.arange(5.0)[1:]])
    results = {
        "settings": {name: value for name, value in settings.items() if isinstance(value, (bool, int, str))},
        "streams": list(stand_in_gpu.EVENTS),
        "outputs": [run([torch.ones(4)])[0].tolist(), first.tolist()],
        "workspace": [BACKEND.workspace_bytes(CPU)],
    }
    with mock.patch.dict(stand_in_gpu.FAULTS, scratch=2**30 + 1):
        build_and_load(double, [torch.ones(4)])[0]([torch.ones(4)])
    results["workspace"].append(BACKEND.workspace_bytes(CPU))
    faults = {"logged": "Cuda Runtime (out of memory)", "empty": True, "aliased": "kiln_input_0"}
    for fault, value in (faults | {"dtype": "HALF", "format": "CHW32"}).items():
        with mock.patch.dict(stand_in_gpu.FAULTS, {fault: value}):
            results[fault] = error_of(lambda: build_and_load(double, [torch.ones(4)]))
    results["no converter"] = error_of(lambda: build_and_load(Function(lambda x: (x.lgamma(),)), [torch.ones(4)]))
    (FOLDER / "junk").write_bytes(b"junk")
    results["junk"] = error_of(lambda: BACKEND.load(FOLDER, {"engine": "junk", "inputs": [], "outputs": []}, CPU))
    return results


def rehearse_restarts():
    """Which kernels the RTX edition's runtime compiles in a trial, in a server, and after its restart."""
    folder, handle, _ = built(Function(lambda x: (x * 2,)), [torch.ones(4)], (), [[0]])
    compiled = []
    with mock.patch("comfyui_kiln.backends.tensorrt.engine.is_rtx", return_value=True):
        for sizes in ([4], [4, 6], [4, 6]):
            stand_in_gpu.EVENTS.clear()
            run = BACKEND.load(folder, handle, CPU)
            for size in sizes:
                run([torch.ones(size)])
            compiled.append([event for event in stand_in_gpu.EVENTS if event.startswith("compile")])
    return {"compiled": compiled}


@torch.no_grad()
def main():
    torch.manual_seed(0)
    stand_in_gpu.install(WHEEL)
    gc.freeze()  # torch-tensorrt collects garbage in every build, which takes long with torch loaded.
    fused, decomposed, plain = RECIPES
    cases = [
        ("ResBlock", torch.float16, fused),
        ("BasicTransformerBlock", torch.float32, fused),
        ("SpatialTransformer", torch.float32, fused),
        ("DoubleStreamBlock", torch.bfloat16, fused),
        ("masked attention", torch.float16, fused),
        ("masked attention", torch.float16, decomposed),
        ("masked attention", torch.float32, plain),
    ]
    results = {f"{name}, {recipe.name}": rehearse_block(name, dtype, recipe) for name, dtype, recipe in cases}
    (FOLDER / "results.json").write_text(json.dumps(results | rehearse_calls() | rehearse_restarts()))


if __name__ == "__main__":
    main()
