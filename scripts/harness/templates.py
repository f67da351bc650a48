"""Counts ComfyUI's workflow templates by the model families that they load.

A template gives only a file's name, so the patterns below are model-labelled from names, not from the files.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from importlib import metadata, resources
from typing import Any

from .families import FAMILIES, KNOWN_MISSES

PACKAGE = "comfyui-workflow-templates-json"
LOADERS = {"UNETLoader", "CheckpointLoaderSimple", "ImageOnlyCheckpointLoader"}

# These load through the same nodes.
NOT_DIFFUSION = r"sam3|rt_detr"
# No class of ComfyUI 0.33 has these names.
NEWER = {
    "FIBO 2": r"fibo2",
    "Flux 3": r"flux3",
    "Ming-Image": r"ming_image",
    "MOSS-Image": r"moss_image",
    "Qwen-Image 2.1": r"qwen_image_2\.1",
    "YuE 2": r"yue2",
}
# The first pattern that is found in a file's name decides.
PATTERNS = NEWER | {
    "ACE-Step 1.5": r"ace_?step_v?1\.5",
    "ACE-Step": r"ace_step",
    "Anima": r"^anima-",
    "Boogu": r"boogu",
    "Chroma Radiance": r"chroma-radiance",
    "Chroma": r"chroma",
    "CogVideoX": r"^void_",
    "ERNIE-Image": r"ernie",
    "PiD": r"^pid_",
    "Flux 2": r"flux-?2",
    "Flux": r"flux\.?1",
    "HiDream-O1": r"hidream_o1",
    "HiDream": r"hidream",
    "Hunyuan3D 2.1": r"hunyuan_3d_v2\.1",
    "Hunyuan3D 2": r"hunyuan3d",
    "HunyuanVideo 1.5": r"hunyuanvideo1\.5|capybara",
    "HunyuanVideo": r"hunyuan_video",
    "Ideogram 4": r"ideogram4",
    "JoyImage": r"joyai",
    "Kandinsky 5": r"kandinsky5",
    "Krea 2": r"krea2",
    "Lens": r"^lens_",
    "LongCat-Image": r"longcat",
    "Lotus": r"lotus|sdpose",
    "LTX-2.3": r"ltx-2\.",
    "LTX-2": r"ltx-2",
    "LTX-Video": r"ltx-video",
    "Lumina 2": r"netayume|newbie",
    "Mage-Flow": r"mage_flow",
    "MiniMax H3": r"minimax_h3|fasth3",
    "MiniMax Music 3": r"minimax_music3",
    "OmniGen 2": r"omnigen2",
    "Ovis": r"ovis",
    "PixelDiT": r"pixeldit",
    "Qwen-Image Edit": r"qwen_image_edit|firered",
    "Qwen-Image": r"qwen_image",
    "SD 1.5": r"v1-5|dreamshaper_8",
    "SD3": r"sd3",
    "SDXL": r"sd_xl",
    "SeedVR2": r"seedvr2",
    "Stable Audio 3": r"stable_audio_3",
    "Stable Audio": r"stable-audio",
    "SVD": r"^svd",
    "Trellis 2": r"trellis|pixal3d",
    "TripoSplat": r"triposplat",
    "Wan Animate 2": r"wan_animate_2",
    "Wan Animate": r"wan.*animate",
    "Wan camera": r"wan.*camera",
    "Wan causal": r"causal_forcing",
    "Wan Dancer": r"wan.*dancer",
    "Wan HuMo": r"humo",
    "Wan S2V": r"wan.*s2v",
    "Wan SCAIL": r"wan.*scail",
    "Wan VACE": r"wan.*vace",
    "Wan 2.2 5B": r"wan2\.2.*_5b",
    # Only Wan 2.1 attends to its picture. Wan 2.2's blocks are the same with a picture as without.
    "Wan i2v": r"wan2[._]?1.*(i2v|flf2v|fun_|move)|chrono_edit",
    "Wan": r"^wan",
    "Z-Image": r"z_image",
}


def print_template_counts() -> None:
    loading = [files for files in map(_model_files, _templates()) if files]
    diffusion = [found for files in loading if (found := {_family(name) for name in files if _diffuses(name)})]
    loadable = [found for found in diffusion if not found & NEWER.keys()]
    covered = sum(found <= FAMILIES.keys() - KNOWN_MISSES.keys() for found in diffusion)
    print("| Family | Templates | In the support table |\n| --- | --- | --- |")
    counts = Counter(family for found in diffusion for family in sorted(found))
    for family, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        state = (
            "misses"
            if family in KNOWN_MISSES
            else "yes"
            if family in FAMILIES
            else "not in ComfyUI 0.33"
            if family in NEWER
            else "no"
        )
        print(f"| {family} | {count} | {state} |")
    print(f"\n{PACKAGE} {metadata.version(PACKAGE)}: {len(loading)} templates load a local model,")
    print(f"{len(diffusion)} a diffusion model, and {len(loadable)} only families that ComfyUI 0.33 has.")
    shares = f"{covered / len(diffusion):.1%} and {covered / len(loadable):.1%}"
    print(f"Every family holds for {covered}, which is {shares} of those two.")


def _templates() -> Iterator[dict[str, Any]]:
    for file in (resources.files(PACKAGE.replace("-", "_")) / "templates").iterdir():
        # The folder holds indexes too.
        if file.name.endswith(".json") and "nodes" in (content := json.loads(file.read_bytes())):
            yield content


def _model_files(template: dict[str, Any]) -> set[str]:
    """Bypassed loaders count too: a template offers them as alternatives."""
    graphs = [template, *template.get("definitions", {}).get("subgraphs", [])]
    return {node["widgets_values"][0].lower() for graph in graphs for node in graph["nodes"] if node["type"] in LOADERS}


def _diffuses(file: str) -> bool:
    return not re.search(NOT_DIFFUSION, file)


def _family(file: str) -> str:
    """An unknown file is a family of its own, so that it shows and counts as not covered."""
    return next((family for family, pattern in PATTERNS.items() if re.search(pattern, file)), file)
