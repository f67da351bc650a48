"""Kiln's rewrites for a GPU: their values, and what they save on the simulated card."""

import pytest
import torch
from torch.fx import GraphModule
from torch.nn import functional

from card import table
from card.blocks import Block
from comfyui_kiln.backends.inductor.flags import GPU_REWRITES
from comfyui_kiln.backends.inductor.gpu import forms
from comfyui_kiln.backends.inductor.gpu.rewrites import rewrite
from inductor.programs import error, export, weight

pytestmark = pytest.mark.torch_internals

HALF = torch.float16


def rewritten(function, inputs, dynamic=None, names=GPU_REWRITES):
    """The results of the rewritten graph, and the forms that it ran."""
    program, ran = export(function, inputs, dynamic), []

    def noted(name, form):
        return lambda **arguments: ran.append(name) or form(**arguments)

    module = GraphModule(program.graph_module, program.graph)
    with pytest.MonkeyPatch.context() as patch:
        for name, form in vars(forms).items():
            if getattr(form, "__module__", None) == forms.__name__ and not name.startswith("_"):
                patch.setattr(forms, name, noted(name, form))
        rewrite(module, names)
    return module(*inputs), ran


CONVOLUTIONS = {
    "large image": ("channels_last_convolution", (2, 8, 9, 7), (16, 8, 3, 3), {"padding": 1}),
    "dilated": ("channels_last_convolution", (1, 8, 4, 2), (16, 8, 3, 3), {"padding": 2, "dilation": 2}),
    "odd pixels": ("channels_last_convolution", (1, 8, 3, 3), (32, 8, 3, 3), {"padding": 1}),
    "odd channels": ("channels_last_convolution", (1, 3, 4, 4), (8, 3, 1, 1), {}),
    "padded 1x1": ("channels_last_convolution", (1, 8, 4, 4), (8, 8, 1, 1), {"padding": 1}),
    "small image": ("patch_convolution", (2, 8, 4, 3), (48, 8, 3, 3), {"padding": 1}),
    "uneven": ("patch_convolution", (2, 8, 7, 4), (48, 8, 3, 2), {"padding": (1, 0), "stride": (2, 1)}),
    "strided 1x1": ("patch_convolution", (1, 8, 8, 4), (16, 8, 1, 1), {"stride": 2}),
    "1x1": ("pointwise_convolution", (2, 8, 5, 3), (16, 8, 1, 1), {}),
    "1x1, aligned": ("pointwise_convolution_of_input", (2, 8, 6, 4), (16, 8, 1, 1), {}),
    "grouped": (None, (1, 16, 2, 4), (16, 8, 3, 3), {"padding": 1, "groups": 2}),
    "no batch": (None, (8, 2, 4), (16, 8, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(("form", "image", "filters", "geometry"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_a_convolution_keeps_its_values_and_strides(form, image, filters, geometry, has_bias):
    def convolve(*operands):
        return [functional.conv2d(*operands, **geometry).view(-1)]

    inputs = [torch.randn(image).half(), weight(*filters, dtype=HALF), torch.randn(filters[0]).half()][: 2 + has_bias]
    (result,), ran = rewritten(convolve, inputs)
    assert ran == ([form] if form else [])
    assert error(result, *convolve(*inputs)) < 1e-3


@pytest.mark.parametrize(
    ("dtype", "dynamic", "names", "ran"),
    [
        (torch.float32, None, GPU_REWRITES, ["channels_last_convolution"]),
        (HALF, [(2, 3), ()], GPU_REWRITES, ["channels_last_convolution"]),
        (HALF, None, ["channels_last"], ["channels_last_convolution"]),
        (HALF, None, ["group_norm"], []),
    ],
)
def test_patches_need_16_bits_a_fixed_size_and_their_flag(dtype, dynamic, names, ran):
    inputs = [torch.randn(1, 8, 4, 2, dtype=dtype), weight(16, 8, 3, 3, dtype=dtype)]
    assert rewritten(lambda *operands: [functional.conv2d(*operands, padding=1)], inputs, dynamic, names)[1] == ran


@pytest.mark.parametrize("size", [(2, 12, 7), (2, 12, 1, 1), (1, 12, 3, 4, 5)])
@pytest.mark.parametrize("parameters", [0, 1, 2])
def test_a_group_norm_keeps_its_values(size, parameters):
    def normalise(image, *others):
        return [functional.group_norm(image, 3, *others)]

    inputs = [torch.randn(size), *(torch.randn(12) for _ in range(parameters))]
    (result,), ran = rewritten(normalise, inputs)
    assert ran == ["group_norm"]
    assert error(result, *normalise(*inputs)) < 1e-5


def test_compiled_norms_and_products_bear_16_bits_and_a_large_mean(card):
    def stage(far, image, pointwise, filters):
        convolved = functional.conv2d(functional.conv2d(image, pointwise), filters, padding=1)
        return [functional.group_norm(far.movedim(-1, 1), 2).contiguous(), convolved]

    # The squares of these values are beyond fp16, and in fp32 their sum would lose the variance.
    far = (30_000 + 32 * torch.randn(1, 45, 37, 8)).half()
    inputs = [far, torch.randn(2, 8, 4, 2).half(), weight(8, 8, 1, 1, dtype=HALF), weight(48, 8, 3, 3, dtype=HALF)]
    results, counts = card.run(card.load(Block(stage, inputs)), inputs)
    for result, expected in zip(results, stage(*(tensor.double() for tensor in inputs)), strict=True):
        assert error(result, expected.half()) < 1e-3
    assert {kernel.name for kernel in counts.kernels if kernel.programs is None} == {"bmm", "mm"}


@pytest.mark.slow
@pytest.mark.parametrize("case", table.CASES)
def test_at_full_size_an_artifact_and_each_rewrite_save_bytes(case):
    eager, compiled, without_rewrite = table.measure(case)
    assert compiled.launches < eager.launches
    assert all(compiled.bytes_moved < other.bytes_moved for other in (eager, without_rewrite) if other)


def test_only_channels_that_a_convolution_reads_are_joined_last():
    def dense(first, second, filters):
        return [functional.conv2d(torch.cat([first, second], 1), filters).view(-1), torch.cat([second, first], 1)]

    inputs = [torch.randn(2, 8, 5, 4), torch.randn(2, 3, 5, 4), weight(4, 11, 3, 3)]
    results, ran = rewritten(dense, inputs)
    assert ran == ["joined_channels", "channels_last_convolution"]
    assert all(error(result, expected) < 1e-6 for result, expected in zip(results, dense(*inputs), strict=True))
