"""Reads a workflow in the API's format, and makes the variants of it that are to be built."""

import argparse
import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..runtime.json_files import JsonFileError, read_json
from ..runtime.options import AUTO, MODES, ON_FAILURE
from .context import CommandError

Graph = dict[str, dict[str, Any]]
Size = tuple[int, int]

_COMPILE_NODES = ("KilnCompileModel", "KilnCompileVAE", "KilnCompileControlNet", "KilnCompileWanVideo", "KilnCompile")
_OTHER_WIRES = ("CONTROL_NET", "MODEL_PATCH", "UPSCALE_MODEL", "LATENT_UPSCALE_MODEL", "INTERP_MODEL")
"""Encoders are left out, since the switch builds them only once they have run for long."""
_SWITCHED = {
    "MODEL": ("KilnCompileModel", "model"),
    "VAE": ("KilnCompileVAE", "vae"),
    "WANVIDEOMODEL": ("KilnCompileWanVideo", "model"),
    **dict.fromkeys(_OTHER_WIRES, ("KilnCompile", "model")),
}
"""By the type of each wire that the switch reaches, the node that does the same, and its input."""
_LARGEST_MB = 128
"""Above the 100 MB that ComfyUI takes in a request."""
_HOW_TO_EXPORT = "Open it in ComfyUI and choose Export (API) in the File menu."


def parse_size(text: str) -> Size:
    if not (match := re.fullmatch(r"\s*([1-9]\d*)(?:\s*[x×X*]\s*([1-9]\d*))?\s*", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1024x768")
    return int(match[1]), int(match[2] or match[1])


def read_workflow(path: Path) -> Graph:
    try:
        content = read_json(path, _LARGEST_MB)
    except JsonFileError as error:
        advice = f" {_HOW_TO_EXPORT}" if path.suffix.lower() == ".png" else ""
        raise CommandError(f"{path} is not JSON that Kiln can use: {error}{advice}") from error
    if isinstance(content, dict) and isinstance(content.get("nodes"), list):
        raise CommandError(f"{path} is in the editor's format, and this needs the API's. {_HOW_TO_EXPORT}")
    # The body of a request to /prompt will do too.
    graph = content.get("prompt", content) if isinstance(content, dict) else None
    if not isinstance(graph, dict):
        raise CommandError(f"{path} is not a workflow: it should map node ids to nodes.")
    for node_id in (node_id for node_id, node in graph.items() if not _is_node(node)):
        raise CommandError(f'{path} is not a workflow: node "{node_id}" needs a class_type and inputs.')
    return graph


def _is_node(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)


def as_under_the_switch(graph: Graph, output_types: Callable[[str], list[Any]]) -> Graph:
    """A workflow without compile nodes gets one before each use of a model. Any other stays as it is."""
    changed = copy.deepcopy(graph)
    if any(node["class_type"] in _COMPILE_NODES for node in graph.values()):
        return changed
    for node in list(changed.values()):
        for name, link in node["inputs"].items():
            match link:
                case [str(source), int(slot)] if source in graph:
                    kind = str(dict(enumerate(output_types(graph[source]["class_type"]))).get(slot))
                case _:
                    continue
            # A node that gives the same type only patches what it takes.
            if kind in _SWITCHED and kind not in output_types(node["class_type"]):
                class_type, wire = _SWITCHED[kind]
                widgets = {"backend": AUTO, "mode": MODES[0], "on_failure": ON_FAILURE[0]}
                changed[f"{source}-{slot}-kiln"] = {"class_type": class_type, "inputs": {wire: link, **widgets}}
                node["inputs"][name] = [f"{source}-{slot}-kiln", 0]
    return changed


def with_widgets(graph: Graph, **widgets: str) -> Graph:
    """They are set on every compile node that does not opt out."""
    changed = copy.deepcopy(graph)
    for node in changed.values():
        if node["class_type"] in _COMPILE_NODES and node["inputs"].get("mode") != "off":
            node["inputs"].update(widgets)
    return changed


def variant(graph: Graph, size: Size | None, steps: int | None) -> Graph:
    changed = copy.deepcopy(graph)
    resized = False
    for node in changed.values():
        inputs = node["inputs"]
        if size and "width" in inputs and "height" in inputs and "batch_size" in inputs:
            inputs["width"], inputs["height"] = size
            resized = True
        if steps and "steps" in inputs:
            inputs["steps"] = steps
    if size and not resized:
        raise CommandError("--size has nothing to change: no node in the workflow makes a latent of a given size.")
    return changed


def with_compute_dtype(graph: Graph, dtype: str) -> Graph:
    """On a CPU, ComfyUI would compute in fp32 whatever the weights are stored in."""
    changed = copy.deepcopy(graph)
    for node_id, node in list(changed.items()):
        if node["class_type"] == _COMPILE_NODES[0]:
            inputs = {"model": node["inputs"].get("model"), "dtype": dtype}
            changed[f"{node_id}-dtype"] = {"class_type": "ModelComputeDtype", "inputs": inputs}
            node["inputs"]["model"] = [f"{node_id}-dtype", 0]
    return changed
