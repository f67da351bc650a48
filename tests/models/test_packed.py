"""Checkpoints whose packed weights are the artifact's inputs, through a real server."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import has_gpu, lora, model_file, relative_error, workflow
from support.injection import entries
from support.quantised import loaded_by
from support.twins import render_twins, settle

pytestmark = pytest.mark.skipif(has_gpu(), reason="tests/gpu covers these on a card")

SETTINGS = {"size": 64, "steps": 1}


@pytest.fixture
def formats(comfyui):
    pytest.importorskip("comfy_kitchen")
    import comfy.quant_ops

    return comfy.quant_ops


def block_weight_types(server):
    """Of the artifacts for Wan's block that the cache holds."""
    parts = [entry.key.parts for entry in entries(server.folder / "user" / "__kiln")]
    return {name for key in parts if key.get("region") == "WanAttentionBlock" for name in key["weight types"].split()}


def twins_of(server, loader, **settings):
    return render_twins(server, graph=loaded_by(loader, "inductor", "wan", **SETTINGS, **settings))


@pytest.mark.slow
def test_gguf_runs_packed_and_a_lora_finds_its_artifact_built(server):
    bare = render_twins(server, "wan", checkpoint_dtype="q4k", **SETTINGS).assert_right_and_compiled(share=0.999)
    assert "uint8" in block_weight_types(server)
    assert relative_error(bare.latent, server.render(workflow("wan", **SETTINGS)).latent) < 0.2
    server.post("/harness/release_worker")
    settle(server)
    server.post("/harness/keep_worker")
    patched = render_twins(server, "wan", checkpoint_dtype="q4k", before=[lora("wan")], **SETTINGS)
    assert relative_error(patched.eager_latent, bare.eager_latent) > 0.02
    assert patched.assert_right_and_compiled(share=0.999).compiles == 0
    again = render_twins(server, "wan", checkpoint_dtype="q4k", **SETTINGS).assert_right_and_compiled(share=0.999)
    assert again.compiles == 0


def assert_as_close_to_the_float_file_as_eager(server, loader):
    """Rounding the activations turns a difference of one bit into one as large as the rounding itself."""
    renders = []
    for loras in ([], [lora("wan", strength=3)]):
        exact = server.render(workflow("wan", before=loras, **SETTINGS)).latent
        renders.append(twins := twins_of(server, loader, after=[("WatchQuantisedProducts", {})], before=loras))
        with_kiln, without_kiln = server.post("/tests/counts")[-2:]
        assert (twins.eager, twins.failures) == (0, []), twins.report
        assert relative_error(twins.latent, exact) < 1.25 * relative_error(twins.eager_latent, exact)
        assert twins.error < 1.5 * relative_error(twins.eager_latent, exact)
    assert relative_error(renders[1].eager_latent, renders[0].eager_latent) > 4 * renders[0].error + 0.02
    assert renders[1].compiles == 0
    return with_kiln, without_kiln


@pytest.mark.parametrize(
    ("loader", "packing", "stored"),
    [
        ("UNETLoader", "scaledfp8", "uint8"),
        ("UNETLoader", "convrot", "int8"),
        pytest.param("UNETLoader", "int8", "int8", marks=pytest.mark.slow),
        pytest.param("LoaderOnFp8Card", "scaledfp8", "float8_e4m3fn", marks=pytest.mark.slow),
    ],
)
def test_comfyuis_formats_run_without_their_layers(server, formats, loader, packing, stored):
    inputs = {"unet_name": model_file("wan", dtype=packing).name, "weight_dtype": "default"}
    with_kiln, without_kiln = assert_as_close_to_the_float_file_as_eager(server, (loader, inputs))
    assert with_kiln == 0 < without_kiln
    assert stored in block_weight_types(server)


def packed_tensors(formats, name, key, weight):
    packed = formats.QuantizedTensor.from_float(weight.float(), formats.QUANT_ALGOS[name]["comfy_tensor_layout"])
    notes = torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)
    parts = {part: each.contiguous() for part, each in packed.state_dict(key).items()}
    return {**parts, key.removesuffix("weight") + "comfy_quant": notes}


@pytest.mark.slow
def test_a_4_bit_format_calls_kitchen_with_the_artifacts_inputs(server, formats):
    tensors = load_file(model_file("wan").ensure())
    for key in [key for key, each in tensors.items() if key.startswith("blocks.") and each.ndim == 2]:
        tensors |= packed_tensors(formats, "convrot_w4a4", key, tensors[key])
    (folder := server.folder / "models" / "diffusion_models").mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "w4a4.safetensors")
    inputs = {"unet_name": "w4a4.safetensors", "weight_dtype": "default"}
    assert_as_close_to_the_float_file_as_eager(server, ("UNETLoader", inputs))
    wrappers = {path: path.read_text() for path in server.folder.glob("user/**/wrapper.py")}
    assert any("kiln_kitchen_linear" in text and "kiln_opaque" not in text for text in wrappers.values())


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
def test_block_scaled_formats_give_their_layers_own_result(formats, name, monkeypatch):
    """A CPU has no product for them. Without one, kitchen still rounds both sides, and then multiplies floats."""
    import comfy.ops

    from comfyui_kiln.runtime.blocks.packed import packed_layer
    from comfyui_kiln.worker.packed_layer import PackedLinear

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", mock.Mock(side_effect=RuntimeError), raising=False)
    layer = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32).Linear(64, 48, device="cpu")
    layer.load_state_dict({**packed_tensors(formats, name, "weight", torch.randn(48, 64)), "bias": torch.randn(48)})
    packed = packed_layer(layer, torch.float32, torch.device("cpu"))
    traced = PackedLinear(json.loads(json.dumps(packed.description())))
    traced.tensors.update(zip(traced.tensors, packed.take([]), strict=True))
    rows = torch.randn(2, 9, 64)
    with torch.no_grad():
        assert torch.equal(traced(rows), layer(rows))
        assert not torch.allclose(layer(rows), rows @ layer.weight.dequantize().T + layer.bias, atol=1e-3)
