"""What every backend promises, on every device present. On a GPU machine: python scripts/test.py tests/backends"""

import json
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

from comfyui_kiln import backends
from comfyui_kiln.backends.ops.attention import as_sdpa, attention

WIDTH, HEADS = 64, 2
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TF32_TOLERANCE = 4e-3
"""GPU libraries may round the factors of an fp32 product to 10 bits, as torch's own convolutions do."""


class Block(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, image, context, filters, filter_bias, gain, shift, to_query, to_key_value, out, out_bias):
        features = functional.silu(functional.conv2d(image, filters, filter_bias, padding=1))
        tokens = functional.layer_norm(features.flatten(2).transpose(1, 2), (WIDTH,), gain, shift)
        parts = functional.linear(tokens, to_query), *functional.linear(context, to_key_value).chunk(2, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = functional.linear(self.attend(q, k, v, None, None, False).flatten(2), out, out_bias)
        return attended.contiguous(), (image + features).contiguous()


def activations(seed, batch=2, height=10, width=12, keys=19):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in [(batch, WIDTH, height, width), (batch, keys, WIDTH)]]


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    vector, square = (WIDTH,), (WIDTH, WIDTH)
    shapes = [(*square, 3, 3), vector, vector, vector, square, (2 * WIDTH, WIDTH), square, vector]
    drawn = [torch.randn(shape, generator=generator) for shape in shapes]
    return [weight / weight[0].numel() ** 0.5 for weight in drawn]


@dataclass
class Artifact:
    program: backends.Program
    device: torch.device
    dtype: torch.dtype

    def arguments(self, seed=0, weight_seed=100, **sizes):
        return [tensor.to(self.device, self.dtype) for tensor in (*activations(seed, **sizes), *weights(weight_seed))]

    def run(self, arguments):
        with torch.inference_mode():
            return list(self.program(list(arguments)))

    def check(self, arguments):
        outputs = self.run(arguments)
        expected = Block(as_sdpa)(*(tensor.to("cpu", torch.float64) for tensor in arguments))
        tolerance = max(TOLERANCES[self.dtype], 0 if self.device.type == "cpu" else TF32_TOLERANCE)
        for output, wanted in zip(outputs, expected, strict=True):
            assert (output.shape, output.dtype, output.device) == (wanted.shape, self.dtype, self.device)
            assert output.is_contiguous()
            assert (output.cpu().double() - wanted).norm() / wanted.norm() < tolerance
        return outputs


@pytest.fixture(scope="module")
def artifact_for(backend_name, device, recipes, comfyui, tmp_path_factory):
    """Builds once per dtype. The fp32 artifact has symbolic sizes if a recipe takes them, which saves a build."""
    built = {}

    def build(dtype):
        symbolic = dtype == torch.float32 and any(recipe.dynamic for recipe in recipes)
        recipe = next(recipe for recipe in recipes if recipe.dynamic or not symbolic)
        examples = [tensor.to(device, dtype) for tensor in (*activations(1), *weights(2))]
        shapes = torch.export.ShapesCollection()
        if symbolic:
            shapes[examples[0]] = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
            shapes[examples[1]] = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
        (folder := tmp_path_factory.mktemp(backend_name) / "built").mkdir()
        with torch.no_grad():
            program = torch.export.export(
                Block(attention), tuple(examples), dynamic_shapes=shapes if symbolic else None, strict=False
            )
            job = backends.Build(program, examples, recipe.name, recipe.flags, folder, lambda stage: None)
            handle = json.loads(json.dumps(backends.builder(backend_name)(job)))
        moved = folder.rename(folder.with_name("stored"))
        return Artifact(backends.backend(backend_name).load(moved, handle, device), device, dtype)

    def get(dtype):
        if dtype not in built:
            built[dtype] = build(dtype)
        return built[dtype]

    yield get
    backends.backend(backend_name).release_memory()


@pytest.fixture(params=TOLERANCES, ids=["fp32", "fp16", "bf16"])
def artifact(request, artifact_for):
    return artifact_for(request.param)


def test_it_computes_the_block(artifact):
    artifact.check(artifact.arguments())


def test_it_follows_other_weights(artifact):
    first = artifact.check(artifact.arguments(weight_seed=3))
    second = artifact.check(artifact.arguments(weight_seed=4))
    assert not torch.equal(first[0], second[0])


def test_it_follows_weights_that_change_in_place(artifact):
    arguments = artifact.arguments()
    first = artifact.check(arguments)
    for weight, other in zip(arguments[2:], weights(5), strict=True):
        weight.data.copy_(other)  # through .data, which leaves the version counter alone
    assert not torch.equal(first[0], artifact.check(arguments)[0])


def test_it_leaves_its_inputs_alone(artifact):
    arguments = artifact.arguments()
    artifact.run(arguments)
    assert all(map(torch.equal, arguments, artifact.arguments()))


def test_later_calls_leave_earlier_outputs_intact(artifact, backend_name):
    outputs = artifact.run(artifact.arguments(seed=6))
    copies = [output.clone() for output in outputs]
    artifact.check(artifact.arguments(seed=7))
    backends.backend(backend_name).release_memory()
    artifact.check(artifact.arguments(seed=8))
    assert all(map(torch.equal, outputs, copies))


@pytest.mark.parametrize(
    "sizes", [{"batch": 3, "height": 13, "width": 15, "keys": 31}, {"height": 7, "width": 9, "keys": 11}], ids=str
)
def test_symbolic_sizes_serve_sizes_that_the_build_never_saw(artifact_for, recipes, sizes):
    if not any(recipe.dynamic for recipe in recipes):
        pytest.skip("no recipe that can be built here takes symbolic sizes")
    artifact = artifact_for(torch.float32)
    artifact.check(artifact.arguments(**sizes))


def test_the_ladder_ends_without_flags(backend_name, device, recipes):
    ladder = backends.backend(backend_name).recipes(device)
    assert ladder[-1].flags == ()
    assert len({recipe.name for recipe in ladder}) == len(ladder)
    assert all(recipe.share > 0 for recipe in ladder)
