"""ComfyUI picks its `manual_cast` layers by the device, and one artifact serves both kinds."""

import pytest
import torch
from torch import nn

CPU = torch.device("cpu")


@pytest.mark.parametrize("method", ["forward", "forward_comfy_cast_weights"])
def test_they_share_a_description_until_a_pack_patches_one(comfyui, monkeypatch, method):
    from comfy.ops import disable_weight_init, manual_cast

    from comfyui_kiln.runtime.blocks.block import Block

    plain, casting = (nn.Sequential(ops.LayerNorm(8), ops.Linear(8, 8)) for ops in (disable_weight_init, manual_cast))
    expected, block = Block(plain, torch.float32, CPU).digest, Block(casting, torch.float32, CPU)
    assert block.obstacle is None and block.digest == expected
    monkeypatch.setattr(manual_cast.LayerNorm, method, lambda self, x: x)
    assert not block.is_current(torch.float32, CPU)
    assert Block(casting, torch.float32, CPU).digest != expected
