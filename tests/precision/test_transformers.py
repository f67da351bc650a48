"""`int8` on trained transformers, whose outliers seeded weights lack. Add -s to see the figures."""

import numpy
import pytest
import torch
from PIL import Image

from comfyui_kiln.backends.ops.int8 import int8_linear, quantise_rows, with_int8_copies
from comfyui_kiln.worker.precision import lower_precision
from inductor.programs import error, export
from locations import PACK_ROOT, comfyui_path

pytestmark = pytest.mark.slow


def load(name):
    """The model, and one input."""
    transformers = pytest.importorskip("transformers")
    try:
        if "t5" in name:
            text = (PACK_ROOT / "LICENSE").read_text()[400:1300]
            tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
            return transformers.T5EncoderModel.from_pretrained(name).float().eval(), tokens
        model = transformers.AutoModel.from_pretrained(name).float().eval()
    except OSError as reason:
        pytest.skip(f"{name} cannot be downloaded: {reason}")
    picture = Image.open(comfyui_path() / "input" / "example.png").convert("RGB").resize((224, 224))
    return model, torch.from_numpy(numpy.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1


def through_kilns_pass(model, source):
    named = dict(model.named_parameters()) | dict(model.named_buffers())

    def run(source, *tensors):
        return [torch.func.functional_call(model, dict(zip(named, tensors, strict=True)), source).last_hidden_state]

    inputs = [source, *(tensor.detach() for tensor in named.values())]
    program = export(run, inputs)
    assert not program.constants
    copies = lower_precision(program, "int8", 1)
    assert len(copies) > 40
    return program.graph_module(*with_int8_copies(inputs, copies))[0]


def with_every_layer_as(multiply, model, source):
    with pytest.MonkeyPatch.context() as patch:
        for layer in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):
            patch.setitem(vars(layer), "forward", lambda rows, layer=layer: multiply(rows, layer.weight, layer.bias))
        return model(source).last_hidden_state


def unrotated(rows, weight, bias):
    return int8_linear(rows, *quantise_rows(weight), bias, 0)


def convrot(rows, weight, bias):
    """By comfy-kitchen. A layer whose width is no multiple of its group cannot be rotated."""
    from comfy_kitchen.tensor import QuantizedTensor

    settings = {"per_channel": True, "convrot": weight.shape[1] % 256 == 0}
    return torch.nn.functional.linear(
        rows, QuantizedTensor.from_float(weight.data, "TensorWiseINT8Layout", **settings), bias
    )


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "google/flan-t5-small"])
def test_int8_is_as_close_as_convrot_and_halves_the_error_of_no_rotation(name):
    pytest.importorskip("comfy_kitchen")
    model, source = load(name)
    expected = model(source).last_hidden_state
    own = error(through_kilns_pass(model, source), expected)
    plain, theirs = (error(with_every_layer_as(each, model, source), expected) for each in (unrotated, convrot))
    print(f"\n{name}: Kiln {own:.4f}, convrot {theirs:.4f}, without rotation {plain:.4f}")
    assert 1e-3 < own <= theirs
    assert own < 0.55 * plain
