"""Which ops the rewrites take on which processor. What the kernels compute is in test_kernels.py."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from comfyui_kiln.backends.inductor.cpu import ops
from comfyui_kiln.backends.inductor.cpu.rewrites import rewrite
from comfyui_kiln.backends.inductor.flags import REWRITES
from comfyui_kiln.backends.inductor.processor import Processor
from comfyui_kiln.backends.ops.attention import attention
from comfyui_kiln.worker.precision import lower_precision
from inductor.programs import block, block_inputs, error, export, weight

pytestmark = pytest.mark.torch_internals

ZEN = Processor("AVX512", is_amd=True, has_bf16=True, has_vnni=True, has_amx=False)
SKYLAKE = Processor("AVX512", is_amd=False, has_bf16=False, has_vnni=False, has_amx=False)
SAPPHIRE_RAPIDS = dataclasses.replace(SKYLAKE, has_bf16=True, has_vnni=True, has_amx=True)
ARM = Processor("DEFAULT", is_amd=False, has_bf16=False, has_vnni=False, has_amx=False)
ALL = {ops.linear, ops.convolution, ops.attention}


def rewritten(function, inputs, processor=ZEN, precision="model"):
    program = export(function, inputs)
    lower_precision(program, precision)
    module = program.graph_module
    calls_kernels = rewrite(module, REWRITES, processor)
    nodes = [node for node in module.graph.nodes if node.target in ops.ALL]
    assert calls_kernels == bool(nodes)
    return module, nodes


@pytest.mark.parametrize(
    ("processor", "dtype", "stored", "expected"),
    [
        (ZEN, torch.float32, torch.float32, ALL),
        (ZEN, torch.float64, torch.float64, set()),
        (SKYLAKE, torch.float32, torch.float32, ALL - {ops.linear}),
        (SKYLAKE, torch.float32, torch.float16, ALL),
        (SKYLAKE, torch.bfloat16, torch.bfloat16, ALL),
        (SAPPHIRE_RAPIDS, torch.bfloat16, torch.bfloat16, set()),
        (ARM, torch.float32, torch.float32, set()),
    ],
)
def test_the_processor_and_the_types_decide(processor, dtype, stored, expected):
    _, nodes = rewritten(block, block_inputs(dtype=dtype, stored=stored), processor)
    assert {node.target for node in nodes} == expected


@pytest.mark.parametrize(("processor", "count"), [(ZEN, 1), (SKYLAKE, 1), (SAPPHIRE_RAPIDS, 0), (ARM, 0)])
def test_int8_is_left_to_torch_where_it_has_the_better_kernel(processor, count):
    _, nodes = rewritten(block, block_inputs(), processor, "int8")
    assert [node.target for node in nodes].count(ops.int8_linear) == count


@pytest.mark.parametrize("precision", ["model", "bf16", "fp16", "int8"])
@pytest.mark.parametrize("stored", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_weights_reach_the_kernels_without_a_cast(stored, precision):
    _, nodes = rewritten(block, block_inputs(stored=stored), precision=precision)
    assert [node.args[1].op for node in nodes if node.target != ops.attention] == ["placeholder"] * 4


def test_a_cast_that_is_then_written_to_stays():
    def scaled_in_place(rows, matrix):
        matrix = matrix.float()
        matrix[0] *= 2
        return functional.linear(rows, matrix)

    _, (node,) = rewritten(scaled_in_place, [torch.randn(8, 8), weight(8, 8, dtype=torch.float16)])
    assert node.args[1].meta["val"].dtype == torch.float32


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, w: functional.conv2d(x, w[:, :2], groups=2), id="groups"),
        pytest.param(lambda x, w: functional.conv2d(x, w, dilation=2), id="dilation"),
        pytest.param(lambda x, w: functional.conv2d(x, w, stride=33), id="long stride"),
        pytest.param(lambda x, w: functional.conv2d(x[0], w), id="no batch"),
        pytest.param(lambda x, w: functional.linear(x, x[0, 0, 0]), id="vector weight"),
        pytest.param(lambda x, w: functional.linear(x, x[0, 0], w[0, 0, 0, :1]), id="broadcast bias"),
        pytest.param(lambda x, w: attention(x, x, x, x[0, 0] > 0, None, False), id="boolean mask"),
        pytest.param(lambda x, w: attention(x, x, x, x[0, 0, :, :1], None, False), id="mask without keys"),
        pytest.param(lambda x, w: attention(x, x, x, x.flatten(0, 1), None, False), id="mask of merged heads"),
        pytest.param(lambda x, w: attention(x, x[:, :1], x[:, :1], None, None, False), id="shared heads"),
        pytest.param(lambda x, w: attention(x, x, x, None, -1.0, False), id="negative scale"),
    ],
)
def test_what_the_kernels_cannot_do_is_left_to_torch(function):
    _, nodes = rewritten(function, [torch.randn(2, 4, 8, 8), weight(4, 4, 3, 3)])
    assert nodes == []


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-3)])
def test_gelu_without_tanh(dtype, tolerance):
    values = torch.linspace(-12, 12, 1001).to(dtype)
    module, _ = rewritten(lambda x: functional.gelu(x, approximate="tanh"), [values])
    assert "aten.gelu" not in module.code
    assert error(module(values)[0], functional.gelu(values, approximate="tanh")) < tolerance


def test_fp16_that_no_kernel_takes_is_computed_in_fp32():
    inputs = [torch.randn(1, 4, 5, 6, 7), weight(6, 4, 3, 3, 3)]
    module, _ = rewritten(functional.conv3d, inputs, precision="fp16")
    rounded = functional.conv3d(*(tensor.half().float() for tensor in inputs)).half().float()
    (convolution,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.conv3d.default)
    assert [operand.args[1] for operand in convolution.all_input_nodes] == [torch.float32] * 2
    assert torch.equal(module(*inputs)[0], rounded)


def test_a_cast_that_loses_bits_before_a_lowered_precision_stays():
    def rounded_first(rows, matrix):
        return functional.linear(rows, matrix.to(torch.float8_e5m2).float())

    _, (node,) = rewritten(rounded_first, [torch.randn(8, 8), weight(8, 8)], precision="bf16")
    assert node.args[1].op != "placeholder"
