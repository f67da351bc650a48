"""A pack with a model type and a sampler of its own, built as WanVideoWrapper is."""

import inspect

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from .network import Holder, Network


class Loader:
    CATEGORY = "tests"
    FUNCTION = "load"
    RETURN_TYPES = ("WANVIDEOMODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"dtype": ("STRING",), "compiles_itself": ("BOOLEAN",)}}

    def load(self, dtype, compiles_itself):
        device = model_management.get_torch_device()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            network = Network(getattr(torch, dtype)).to(device)
        return (ModelPatcher(Holder(network, {"compile_args": compiles_itself or None}), device, device),)


class Sampler:
    CATEGORY = "tests"
    FUNCTION = "process"
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls):
        return {
            "required": {"model": ("WANVIDEOMODEL",), "tokens": ("INT",), "lora": ("FLOAT",), "skips": ("BOOLEAN",)}
        }

    def process(self, model, tokens, lora, skips):
        network = model.model.diffusion_model
        network.calls, network.skips = 0, skips
        for block in network.blocks:
            block.mix.strength = lora
        x = torch.linspace(0, 999, tokens * 256).sin().view(tokens, 256).to(model.load_device)
        for step in range(3):
            x = network(x=[x], current_step=step)
        return ({"samples": x.cpu()[None]},)


class LaterSampler(Sampler):
    def process(self, **inputs):
        names = list(inspect.signature(Sampler.process).parameters)[1:]
        return super().process(**{name: inputs[name] for name in names})


NODE_CLASS_MAPPINGS = {"WanVideoModelLoader": Loader, "WanVideoSampler": Sampler, "WanVideoSamplerv2": LaterSampler}
