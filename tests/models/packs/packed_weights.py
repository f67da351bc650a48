"""A node pack built as ComfyUI-GGUF is: a tensor subclass of packed bytes, its own layers, and its own patcher."""

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
import folder_paths
import torch

GROUP = 32


class PackedTensor(torch.Tensor):
    """Rows of one fp16 scale and GROUP int8 values. With a floating dtype it is unpacked and only carries the notes."""

    true_shape = None
    lora = None

    @property
    def shape(self):
        return self.true_shape or self.size()

    def detach(self):
        return self

    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs)
        moved.true_shape = self.true_shape
        return moved


def pack(weight):
    groups = weight.float().reshape(-1, GROUP)
    scales = (groups.abs().amax(1, keepdim=True) / 127).half()
    values = (groups / scales).round().clamp(-127, 127).to(torch.int8)
    packed = torch.cat([scales.view(torch.uint8), values.view(torch.uint8)], 1).as_subclass(PackedTensor)
    packed.true_shape = weight.shape
    return packed


def is_packed(weight):
    return isinstance(weight, PackedTensor) and weight.dtype == torch.uint8


def unpack(packed, dtype):
    rows = packed.as_subclass(torch.Tensor)
    scales = rows[:, :2].contiguous().view(torch.float16)
    weight = (rows[:, 2:].view(torch.int8).to(dtype) * scales.to(dtype)).view(packed.shape)
    if packed.lora is None:
        return weight
    key, patches = packed.lora
    return comfy.lora.calculate_weight(patches, weight, key)


class PackedLayer:
    def _load_from_state_dict(self, state_dict, prefix, *rest):
        for name in ("weight", "bias"):
            if prefix + name in state_dict:
                setattr(self, name, torch.nn.Parameter(state_dict[prefix + name], requires_grad=False))

    def forward_comfy_cast_weights(self, input):
        if not is_packed(self.weight):
            return super().forward_comfy_cast_weights(input).as_subclass(torch.Tensor)
        bias = None if self.bias is None else self.bias.to(input)
        return self.multiply(input, unpack(self.weight, input.dtype).to(input.device), bias)


class PackedOps(comfy.ops.manual_cast):
    class Linear(PackedLayer, comfy.ops.manual_cast.Linear):
        def multiply(self, input, weight, bias):
            return torch.nn.functional.linear(input, weight, bias)

    class Conv2d(PackedLayer, comfy.ops.manual_cast.Conv2d):
        def multiply(self, input, weight, bias):
            return self._conv_forward(input, weight, bias)

    class GroupNorm(PackedLayer, comfy.ops.manual_cast.GroupNorm):
        pass

    class LayerNorm(PackedLayer, comfy.ops.manual_cast.LayerNorm):
        pass


class PackedPatcher(comfy.model_patcher.ModelPatcher):
    """A LoRA is noted on the packed tensor, where neither `state_dict` nor `weight_function` shows it."""

    def patch_weight_to_device(self, key, *args, **kwargs):
        weight = comfy.utils.get_attr(self.model, key)
        if not is_packed(weight):
            return super().patch_weight_to_device(key, *args, **kwargs)
        weight.lora = (key, self.patches[key]) if key in self.patches else None
        return None


def _as_in_file(name, tensor):
    if name.endswith(".weight") and tensor.ndim in (2, 4):
        return pack(tensor)
    return tensor.as_subclass(PackedTensor) if "norm" in name and name.endswith(".weight") else tensor


class PackedLoader:
    CATEGORY = "tests"
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"unet_name": ("STRING",)}}

    def load(self, unet_name):
        tensors = comfy.utils.load_torch_file(folder_paths.get_full_path_or_raise("diffusion_models", unet_name))
        packed = {name: _as_in_file(name, tensor) for name, tensor in tensors.items()}
        patcher = comfy.sd.load_diffusion_model_state_dict(packed, {"custom_operations": PackedOps})
        patcher.__class__ = PackedPatcher
        return (patcher,)


NODE_CLASS_MAPPINGS = {"PackedLoader": PackedLoader}
