"""Stands in for what only a graphics card has, so that a CPU takes the same branches in ComfyUI and in Kiln."""

import sys
from unittest import mock

import comfy.model_management
import nodes
import torch


class LoaderOnFp8Card(nodes.UNETLoader):
    """ComfyUI picks layers that multiply in fp8, which torch can do on a CPU too."""

    def load_unet(self, **inputs):
        with mock.patch.object(comfy.model_management, "SUPPORT_FP8_OPS", True):
            return super().load_unet(**inputs)


class PagedLoader(nodes.UNETLoader):
    """Marks the layers as dynamic VRAM does. On a CPU ComfyUI then hands out a new copy of a weight for each use."""

    def load_unet(self, **inputs):
        (patcher,) = super().load_unet(**inputs)
        for layer in patcher.model.modules():
            if hasattr(layer, "comfy_cast_weights") and getattr(layer, "weight", None) is not None:
                layer.comfy_cast_weights, layer._v = True, object()
        return (patcher,)


class CardWithoutFp8:
    """Kiln finds that its device has no fp8, and an artifact that is given some fails."""

    CATEGORY = "tests"
    FUNCTION = "attach"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def attach(self, model):
        def apply(apply_model, call):
            execution = next(
                module for name, module in sys.modules.items() if name.endswith(".runtime.dispatch.execution")
            )
            as_program_inputs = execution.as_program_inputs

            def refusing_fp8(tensors, weights):
                if any(weight.dtype == torch.float8_e4m3fn for weight in weights):
                    raise RuntimeError("This card has no fp8.")
                return as_program_inputs(tensors, weights)

            with (
                mock.patch.object(execution.host, "compiles_fp8", return_value=False),
                mock.patch.object(execution, "as_program_inputs", refusing_fp8),
            ):
                return apply_model(call["input"], call["timestep"], **call["c"])

        clone = model.clone()
        clone.set_model_unet_function_wrapper(apply)
        return (clone,)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (LoaderOnFp8Card, PagedLoader, CardWithoutFp8)}
