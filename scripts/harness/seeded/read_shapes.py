"""A program: reads classes and their arguments as JSON, builds each without weights, and saves its tensors' shapes.

Run as `read_shapes.py COMFYUI REQUEST ANSWER`. It is a process of its own because importing ComfyUI cannot be undone.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch


def _shapes(
    name: str, arguments: dict[str, Any], newer: dict[str, Any], takes_operations: bool, device: str
) -> dict[str, list[int]]:
    import comfy.ops

    module_name, _, class_name = name.rpartition(".")
    cls = getattr(importlib.import_module(module_name), class_name)
    operations = {"operations": comfy.ops.disable_weight_init} if takes_operations else {}
    with torch.device(device):
        try:
            module = cls(**arguments, **newer, **operations)
        except TypeError:
            module = cls(**arguments, **operations)
    return {key: list(tensor.shape) for key, tensor in module.state_dict().items()}


def main(comfyui: str, request: str, answer: str) -> None:
    sys.path[0] = comfyui
    from comfy.cli_args import args

    args.cpu = True
    found: list[dict[str, list[int]] | str] = []
    for entry in json.loads(Path(request).read_text(encoding="utf-8")):
        try:
            found.append(_shapes(*entry))
        except Exception as error:  # One class that this ComfyUI lacks must not stop the others.
            found.append(f"{type(error).__name__}: {error}")
    Path(answer).write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
