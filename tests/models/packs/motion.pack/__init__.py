"""A pack with blocks of its own, built as AnimateDiff-Evolved is. Its start-up code needs the server."""

import torch
from server import PromptServer

from .inner import blocks, with_server

PromptServer.instance.routes.get("/tests/motion")


class AddMotion:
    CATEGORY = "tests"
    FUNCTION = "attach"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "kind": ("STRING",), "gain": ("FLOAT",)}}

    def attach(self, model, kind, gain):
        stage = model.get_model_object("diffusion_model.blocks")
        with torch.random.fork_rng():
            torch.manual_seed(0)
            added = {**vars(blocks), **vars(with_server)}[kind](stage[0].dim, gain).to(model.load_device)
        clone = model.clone()
        clone.add_object_patch("diffusion_model.blocks", torch.nn.ModuleList([*stage, added]))
        return (clone,)


NODE_CLASS_MAPPINGS = {"AddMotion": AddMotion}
