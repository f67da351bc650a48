"""Writes a case's random weights. A deep stack is stored as its first few blocks, which the loader repeats."""

import json
import re
import time
from pathlib import Path

from harness import MODELS
from harness.seeded import SUBFOLDERS
from harness.seeded.comfy_class import ComfyClass, read_shapes
from harness.seeded.layers import Layout
from harness.seeded.lora import lora_layout
from harness.seeded.writer import write_safetensors

from .cases import VAE, Case

DISTINCT_BLOCKS = 3
"""More than the two buffers through which ComfyUI streams, so that a block with another's weights gives an error."""

_POSITION = re.compile(r"\b((?:double_|single_|transformer_)?blocks)\.(\d+)\.")


def full_layout(case: Case) -> Layout:
    if not isinstance(case.architecture, ComfyClass):
        return case.architecture.layout()
    if isinstance(shapes := read_shapes([case.architecture])[case.architecture], str):
        raise ValueError(f"This ComfyUI cannot build {case.title}: {shapes}")
    return case.architecture.layout(shapes)


def stored_name(name: str) -> str:
    return _POSITION.sub(lambda found: f"{found[1]}.{int(found[2]) % DISTINCT_BLOCKS}.", name)


def file_name(case_name: str) -> str:
    """The model and its LoRA have the same name, in two folders."""
    return f"{case_name}.safetensors"


def ensure_files(name: str, case: Case, models: Path) -> None:
    """Of the parts that share a case, one writes while the others wait."""
    claim, done = models / f"{name}.writing", models / f"{name}.done"
    while not done.exists():
        try:
            claim.mkdir(parents=True)
        except FileExistsError:
            time.sleep(0.2)
            continue
        try:
            if not done.exists():
                _write(name, case, models)
                done.touch()
        finally:
            claim.rmdir()


def _write(name: str, case: Case, models: Path) -> None:
    layout = full_layout(case)
    if name == VAE:
        write_safetensors(models / SUBFOLDERS["vae"] / file_name(name), layout, "vae", "fp16")
        return
    sources = {tensor: stored_name(tensor) for tensor in layout}
    path = models / SUBFOLDERS["model"] / file_name(name)
    stored = {source: layout[source] for source in sources.values()}
    if case.packing:
        from harness.seeded.quantised import write_quantised  # It imports torch, which takes seconds.

        written = set(write_quantised(path, stored, "model", case.packing))
        parts = (tensor.removesuffix("weight") + part for tensor in layout for part in ("weight_scale", "comfy_quant"))
        sources |= {part: stored_name(part) for part in parts if stored_name(part) in written}
    else:
        write_safetensors(path, stored, "model", MODELS[case.seeded].dtype)
    path.with_suffix(".json").write_text(json.dumps(sources), encoding="utf-8")
    write_safetensors(models / SUBFOLDERS["lora"] / file_name(name), lora_layout(layout), "lora", "fp16")
