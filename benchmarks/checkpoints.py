"""Writes a published model's random weights. A deep stack is stored as its first blocks, which the loader repeats."""

import json
import re
import time
from pathlib import Path

from cases import Case, Published
from harness import MODELS
from harness.seeded import SUBFOLDERS, classes
from harness.seeded.comfy_class import ComfyClass, read_shapes
from harness.seeded.flux import Flux
from harness.seeded.layers import Layout
from harness.seeded.lora import lora_layout
from harness.seeded.unet import Level, UNet
from harness.seeded.writer import write_safetensors

DISTINCT_BLOCKS = 3
"""More than the two buffers through which ComfyUI streams, so that a block with another's weights gives an error."""

_POSITION = re.compile(r"\b((?:double_|single_|transformer_)?blocks)\.(\d+)\.")


_SDXL_LEVELS = Level(320, (0, 0), (0, 0, 0)), Level(640, (2, 2), (2, 2, 2)), Level(1280, (10, 10), (10, 10, 10))
ARCHITECTURES: dict[str, UNet | Flux | ComfyClass] = {
    "flux": Flux(19, 38),
    "sd15": MODELS["sd15-full"].architecture,
    "sdxl": UNet(_SDXL_LEVELS, 10, context_width=2048, label_width=2816, linear_projections=True),
    "wan": classes.wan(heads=12, hidden_width=8960, depth=30),
    "vae": classes.SD_VAE,
    **{f"tiny-{name}": MODELS[name].architecture for name in ("flux", "sd15", "sdxl")},
    # It is deep enough for its blocks to repeat, and TAESD takes a single build.
    "tiny-wan": classes.wan(heads=2, hidden_width=1024, depth=4),
    "tiny-vae": ComfyClass("comfy.taesd.taesd.TAESD", {}, takes_operations=False),
}


def full_layout(model: Published) -> Layout:
    architecture = ARCHITECTURES[model.architecture]
    if not isinstance(architecture, ComfyClass):
        return architecture.layout()
    if isinstance(shapes := read_shapes([architecture])[architecture], str):
        raise ValueError(f"This ComfyUI cannot build {model.title}: {shapes}")
    return architecture.layout(shapes)


def stored_name(name: str) -> str:
    return _POSITION.sub(lambda found: f"{found[1]}.{int(found[2]) % DISTINCT_BLOCKS}.", name)


def file_name(case: Case) -> str:
    """The model and its LoRA have the same name, in two folders."""
    return f"{case.published_model.architecture}-{case.packing or 'floats'}.safetensors"


def ensure_files(case: Case, models: Path) -> None:
    """Of the processes that share a file, one writes while the others wait."""
    if case.is_network:
        return
    name = file_name(case)
    claim, done = models / f"{name}.writing", models / f"{name}.done"
    while not done.exists():
        try:
            claim.mkdir(parents=True)
        except FileExistsError:
            time.sleep(0.2)
            continue
        try:
            if not done.exists():
                _write(case, models)
                done.touch()
        finally:
            claim.rmdir()


def _write(case: Case, models: Path) -> None:
    layout = full_layout(case.published_model)
    if case.is_vae:
        write_safetensors(models / SUBFOLDERS["vae"] / file_name(case), layout, "vae", "fp16")
        return
    sources = {tensor: stored_name(tensor) for tensor in layout}
    path = models / SUBFOLDERS["model"] / file_name(case)
    stored = {source: layout[source] for source in sources.values()}
    if case.packing:
        from harness.seeded.quantised import write_quantised  # It imports torch, which takes seconds.

        written = set(write_quantised(path, stored, "model", case.packing))
        parts = (tensor.removesuffix("weight") + part for tensor in layout for part in ("weight_scale", "comfy_quant"))
        sources |= {part: stored_name(part) for part in parts if stored_name(part) in written}
    else:
        write_safetensors(path, stored, "model", MODELS[case.model].dtype)
    path.with_suffix(".json").write_text(json.dumps(sources), encoding="utf-8")
    write_safetensors(models / SUBFOLDERS["lora"] / file_name(case), lora_layout(layout), "lora", "fp16")
