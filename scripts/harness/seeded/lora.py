"""The tensors of a LoRA."""

import math

from .layers import Layout, RandomTensor

RANK = 4
# The size of the update relative to the weight that it changes.
RELATIVE_CHANGE = 0.2


def lora_layout(model: Layout) -> Layout:
    """A low-rank update for every linear layer and convolution inside the model's blocks."""
    layout = {}
    for name, weight in model.items():
        if "block" not in name or len(weight.shape) < 2:
            continue
        outputs, inputs, *kernel = weight.shape
        layer = f"diffusion_model.{name.removesuffix('.weight')}"
        up_shape = (outputs, RANK, *(1 for _ in kernel))
        layout[f"{layer}.lora_down.weight"] = RandomTensor((RANK, inputs, *kernel), weight.deviation)
        layout[f"{layer}.lora_up.weight"] = RandomTensor(up_shape, RELATIVE_CHANGE / math.sqrt(RANK))
    return layout
