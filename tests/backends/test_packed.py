"""The ops of quantised layers, against the libraries that define their formats."""

import pytest
import torch

from comfyui_kiln.backends.ops import gguf_blocks
from comfyui_kiln.backends.ops.int8 import GROUPS, int8_linear
from comfyui_kiln.backends.ops.packed_linear import FP8_FORMATS, packed_linear
from inductor.programs import error, packed_weight, weight

pytestmark = pytest.mark.torch_internals


@pytest.mark.parametrize("name", gguf_blocks.BLOCKS)
def test_gguf_blocks_unpack_as_its_own_library_does(name):
    gguf = pytest.importorskip("gguf")
    rows, _ = packed_weight(5, 512, name)
    expected = torch.from_numpy(gguf.quants.dequantize(rows.numpy(), gguf.GGMLQuantizationType[name]))
    # That works in fp32, and ComfyUI's loader in fp16.
    assert error(gguf_blocks.unpack(rows, name).float(), expected) < 1e-3


@pytest.mark.parametrize(("dtype", "name"), FP8_FORMATS.items(), ids=str)
def test_every_finite_fp8_value_is_unpacked_exactly(dtype, name):
    everything = torch.arange(256, dtype=torch.uint8)
    rows = everything[everything.view(dtype).float().isfinite()][:, None]
    result = packed_linear(torch.ones(1, 1), rows, torch.tensor(0.5), None, name)
    assert torch.equal(result, rows.view(dtype).float().T / 2)


@pytest.mark.parametrize("group", [0, *GROUPS])
def test_int8_is_comfy_kitchens(group):
    tensors = pytest.importorskip("comfy_kitchen.tensor")
    settings = {"per_channel": True, "convrot": True, "convrot_groupsize": group} if group else {}
    packed = tensors.QuantizedTensor.from_float(weight(24, 512), "TensorWiseINT8Layout", **settings)
    rows, bias = torch.randn(7, 512), weight(24)
    result = int8_linear(rows, packed._qdata, packed._params.scale.reshape(-1), bias, group)
    assert error(result, torch.nn.functional.linear(rows, packed, bias)) < 1e-3
