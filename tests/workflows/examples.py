"""The example workflows, and how they are made to run on seeded files."""

import json

from harness import MODELS, SeededFile, add_node, model_file
from locations import PACK_ROOT

FOLDER = PACK_ROOT / "workflows"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))

# Each example's seeded model and VAE.
_SEEDED = {
    "kiln_backend_comparison": ("sd15", "sd15"),
    "kiln_flux": ("flux", "flux"),
    "kiln_sd15": ("sd15", "sd15"),
    "kiln_sdxl_lora_controlnet": ("sdxl", "sd15"),
    "kiln_upscale": ("sd15", "sd15"),
    "kiln_wan": ("wan", "wan"),
    "kiln_z_image": ("z-image", "flux"),
}
_CHECKPOINT_VAE_OUTPUT = 2


def api_twin(name):
    return json.loads((FOLDER / "api" / f"{name}.json").read_text(encoding="utf-8"))


def node_id(graph, class_type):
    (found,) = (key for key, node in graph.items() if node["class_type"] == class_type)
    return found


def seeded(name, size=64):
    """The example's API twin, with nothing replaced but its loaders, text encoders and sizes."""
    model, vae = _SEEDED[name]
    entry, graph = MODELS[model], api_twin(name)
    vae_name = SeededFile("vae", vae).name
    for key, node in list(graph.items()):
        inputs = node["inputs"]
        match node["class_type"]:
            case "CheckpointLoaderSimple" | "UNETLoader":
                add_node(graph, key, "UNETLoader", unet_name=model_file(model).name, weight_dtype="default")
                _load_vae_apart(graph, key, vae_name)
            case "VAELoader":
                inputs["vae_name"] = vae_name
            case "LoraLoaderModelOnly":
                inputs["lora_name"] = SeededFile("lora", model).name
            case "ControlNetLoader":
                inputs["control_net_name"] = SeededFile("controlnet", model).name
            case "UpscaleModelLoader":
                add_node(graph, key, "HarnessNetwork", name="esrgan")
            case "LoadImage":
                add_node(graph, key, "HarnessImage", seed=0, width=size, height=size)
            case "CLIPLoader":
                del graph[key]
            case "CLIPTextEncode":
                sizes = {
                    "tokens": entry.tokens,
                    "width": entry.architecture.context_width,
                    "pooled": entry.pooled_width,
                }
                add_node(graph, key, "HarnessConditioning", seed=int(key), **sizes)
            case _ if "batch_size" in inputs:
                inputs.update(width=size, height=size, **({"length": entry.frames} if "length" in inputs else {}))
    return graph


def _load_vae_apart(graph, checkpoint_id, vae_name):
    """A seeded model's file holds no VAE."""
    for node in list(graph.values()):
        if node["inputs"].get("vae") == [checkpoint_id, _CHECKPOINT_VAE_OUTPUT]:
            node["inputs"]["vae"] = add_node(graph, str(max(map(int, graph)) + 1), "VAELoader", vae_name=vae_name)


def write_seeded_files(graph):
    """For a graph that is queued by other means than ComfyServer.queue."""
    for node in graph.values():
        for value in node["inputs"].values():
            if isinstance(value, str) and (file := SeededFile.from_name(value)):
                file.ensure()
    return graph
