"""What each precision changes in a graph, and that every backend on the CPU builds the result."""

import pytest
import torch
from torch.nn import functional

from comfyui_kiln import backends
from comfyui_kiln.backends.ops.attention import attention
from comfyui_kiln.backends.ops.int8 import int8_linear, quantise_weight, with_int8_copies
from comfyui_kiln.contract.sizes import sizes_fit
from comfyui_kiln.worker.precision import lower_precision
from comfyui_kiln.worker.size_guards import size_guards
from inductor.programs import BLOCK_DYNAMIC, CPU, block, block_inputs, error, export, weight

ERRORS = {"fp16": (5e-5, 2e-3), "bf16": (5e-4, 2e-2), "int8": (2e-4, 4e-2)}
"""The least and the most that each does to `block`."""

aten = torch.ops.aten


def lowered(function, inputs, precision, dynamic=None):
    program = export(function, inputs, dynamic)
    lower_precision(program, precision)
    return program


def test_the_models_own_precision_changes_nothing():
    inputs = block_inputs()
    assert lowered(block, inputs, "model").graph_module.code == export(block, inputs).graph_module.code


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_only_matrix_work_is_halved(precision, dtype):
    graph = lowered(block, block_inputs(stored=torch.float32), precision).graph
    halved = {node.target for node in graph.nodes if getattr(node.meta.get("val"), "dtype", None) == dtype}
    assert halved == {aten._to_copy.default, aten.linear.default, aten.conv2d.default, attention}


def test_a_boolean_mask_stays_boolean():
    inputs = [torch.randn(1, 2, 8, 8), torch.rand(8, 8) > 0.5]
    graph = lowered(lambda x, mask: attention(x, x, x, mask, None, False), inputs, "bf16").graph
    (node,) = graph.find_nodes(op="call_function", target=attention)
    assert node.args[3].op == "placeholder"


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "is_quantised"),
    [(32, 16, 8, True), (31, 16, 8, False), (32, 12, 8, False), (32, 16, 12, False)],
)
@pytest.mark.parametrize("dynamic", [None, [(0,), ()]], ids=["static", "dynamic"])
def test_int8_takes_layers_with_many_rows(rows, outputs, inputs, is_quantised, dynamic):
    program = export(functional.linear, [torch.randn(rows, inputs), weight(outputs, inputs)], dynamic)
    lower_precision(program, "int8")
    assert any(node.target is int8_linear for node in program.graph.nodes) == is_quantised
    if dynamic and is_quantised:
        conditions = size_guards(program, [[rows, inputs]])
        assert [sizes_fit(conditions, [[count, inputs]]) for count in (16, 32, 500)] == [False, True, True]


def test_int8_scales_each_row_on_its_own():
    rows = torch.randn(40, 64) * torch.logspace(-6, 6, 40)[:, None]
    matrix = weight(16, 64) * torch.logspace(-3, 3, 16)[:, None]
    size = rows.norm(dim=1, keepdim=True) * matrix.norm(dim=1)
    assert error(int8_linear(rows, *quantise_weight(matrix), None, 64) / size, rows @ matrix.T / size) < 2e-2


def test_int8_leaves_the_layer_after_attention_and_a_weight_that_has_other_uses():
    inputs = block_inputs(keys=40)
    assert lower_precision(export(block, inputs), "int8", 2) == [4]
    inputs = [torch.randn(40, 16), weight(16, 16)]
    assert not lower_precision(export(lambda x, matrix: functional.linear(x, matrix) + matrix[0], inputs), "int8", 1)


def cases():
    for name in ("inductor", "iree"):
        for rung, recipe in enumerate(backends.backend(name).recipes(CPU)):
            for precision in ERRORS:
                marks = [pytest.mark.slow] if rung or precision == "fp16" or name == "iree" else []
                yield pytest.param(name, recipe, precision, marks=marks, id=f"{name}-{recipe.name}-{precision}")


@pytest.mark.parametrize(("name", "recipe", "precision"), list(cases()))
def test_backends_build_each_precision(name, recipe, precision, tmp_path, comfyui):
    backend, inputs = backends.backend(name), block_inputs()
    if missing := backend.probe(CPU, recipe.name):
        pytest.skip(f"{name} needs {missing[0].what}")
    program = export(block, inputs, BLOCK_DYNAMIC if recipe.dynamic else None)
    copies = lower_precision(program, precision)
    job = backends.Build(
        program, with_int8_copies(inputs, copies), recipe.name, recipe.flags, tmp_path, lambda stage: None
    )
    run = backend.load(tmp_path, backends.builder(name)(job), CPU)
    least, most = ERRORS[precision]
    for tensors in (inputs, block_inputs(3, 2, 5, 9) if recipe.dynamic else block_inputs()):
        assert least < error(run(with_int8_copies(tensors, copies))[1], block(*tensors)[1]) < most
