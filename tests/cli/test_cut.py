import itertools

import pytest
import torch

from comfyui_kiln.worker.cut import cut_out, operations
from comfyui_kiln.worker.trace import Function

pytestmark = pytest.mark.torch_internals


def block(x, weight):
    """It has a tuple, a write in place, a symbolic size and a value that is used much later."""
    gate, value = (x @ weight).chunk(2, dim=-1)
    mixed = gate.sigmoid()
    mixed *= value
    return (mixed.reshape(x.shape[0] * 4) + x.flatten(),)


def exported():
    tensors = [torch.randn(3, 4), torch.randn(4, 8)]
    sizes = torch.export.ShapesCollection()
    sizes[tensors[0]] = {0: torch.export.Dim.AUTO}
    return torch.export.export(Function(block), tuple(tensors), dynamic_shapes=sizes, strict=False), tensors


def names(nodes):
    return [
        str(node.target) for node in nodes if "clone" not in str(node.target) and "contiguous" not in str(node.target)
    ]


def test_every_range_is_a_graph_of_just_those_operations():
    program, tensors = exported()
    whole = operations(program)
    for start, stop in itertools.combinations(range(len(whole) + 1), 2):
        part, inputs, expected = cut_out(program, tensors, start, stop)
        assert names(operations(part)) == names(whole[start:stop])
        originals = [tensor.clone() for tensor in inputs]
        torch.testing.assert_close(part.module()(*inputs), expected)
        assert expected and all(map(torch.equal, inputs, originals))


def test_the_whole_range_computes_what_the_block_does():
    program, tensors = exported()
    _, _, results = cut_out(program, tensors, 0, len(operations(program)))
    torch.testing.assert_close(results, block(*tensors))
