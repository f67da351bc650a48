"""The graph that goes to torch-tensorrt, and its shape ranges: valid at both ends, and known to the guards."""

from functools import partial

import pytest
import torch

from comfyui_kiln.backends import UnsupportedError
from comfyui_kiln.backends.ops.attention import as_sdpa, attention
from comfyui_kiln.backends.tensorrt.lowering import lower
from comfyui_kiln.backends.tensorrt.ranges import ShapeRange, choose_ranges
from comfyui_kiln.contract.sizes import sizes_fit
from comfyui_kiln.worker.size_guards import size_guards


def export(function, *shapes, dtype=torch.float32, dynamic=True):
    class Function(torch.nn.Module):
        def forward(self, *tensors):
            return (function(*tensors),)

    tensors, varying = [torch.empty(shape, dtype=dtype) for shape in shapes], {0: torch.export.Dim.AUTO}
    dynamic_shapes = (tuple(varying for _ in shapes),) if dynamic else None
    return torch.export.export(Function(), tuple(tensors), dynamic_shapes=dynamic_shapes, strict=False)


def only_below_50(x):
    return x * 2 if x.shape[0] < 50 else x


def only_multiples_of_8(x):
    return x * 2 if x.shape[0] % 8 == 0 else x


def test_a_static_graph_has_no_range():
    assert choose_ranges(export(torch.sin, (4, 3), dynamic=False)) == [ShapeRange((4, 3), (4, 3), (4, 3))]


@pytest.mark.parametrize(
    ("function", "shape", "smallest", "largest"),
    [
        (torch.sin, (40, 3), 10, 80),
        (torch.sin, (2, 3), 2, 4),
        (only_below_50, (40, 3), 10, 49),
        (only_multiples_of_8, (40, 3), 16, 80),
        (lambda x: x[:, None] * x, (40_000,), 10_000, 40_000),
    ],
    ids=["free", "never 1", "bounded", "multiple", "2^31 elements"],
)
def test_the_guards_end_where_the_range_ends(function, shape, smallest, largest):
    program = export(function, shape)
    (chosen,) = choose_ranges(lower(program))
    assert chosen == ShapeRange((smallest, *shape[1:]), shape, (largest, *shape[1:]))
    guards = size_guards(program, [shape])
    fitting = [size for size in range(largest + 17) if sizes_fit(guards, [(size, *shape[1:])])]
    assert (fitting[0], fitting[-1]) == (smallest, largest)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b, both: torch.cat([a, b]) + both, [(8,), (12,), (20,)]),
        (lambda a, b, grid: (a[:, None] * b).flatten() + grid, [(8,), (12,), (96,)]),
        (lambda a, b: b[: a.shape[0]] + a if a.shape[0] < b.shape[0] else a, [(8,), (12,)]),
    ],
    ids=["sum", "product", "order"],
)
def test_related_sizes_are_valid_at_both_ends(function, shapes):
    program = export(function, *shapes)
    assumed = size_guards(program, shapes)
    ranges = choose_ranges(lower(program))
    for end in ([each.smallest for each in ranges], [each.largest for each in ranges]):
        assert end != shapes
        assert sizes_fit(assumed, end) and sizes_fit(size_guards(program, shapes), end)


def test_a_mask_of_keys_is_spelt_out_for_each_query():
    q, mask = torch.randn(1, 2, 5, 8), torch.tensor([[True, False, True, True, False]])
    program = lower(export(lambda q, m: attention(q, q, q, m > 0, 0.5, False), q.shape, mask.shape, dynamic=False))
    sdpa = torch.ops.aten.scaled_dot_product_attention.default
    (node,) = program.graph.find_nodes(op="call_function", target=sdpa)
    assert node.args[3].meta["val"].shape == (1, 1, 5, 5)
    (result,) = program.graph_module(q, mask.float())
    torch.testing.assert_close(result, sdpa(q, q, q, mask, scale=0.5).transpose(1, 2))


def test_a_dtype_that_no_engine_takes_is_refused():
    with pytest.raises(UnsupportedError, match="float64"):
        lower(export(torch.sin, (4,), dtype=torch.float64))


def filled_slices(x):
    x = x.clone()
    x[-3:] = x[:3] * 2
    x[1:-4, -2:] = x[2:-3, :2] * 3
    x[-3:-0] = x[:0]
    return x


def upcast_attention(x, is_boolean):
    q, mask = x.half()[None, None], x[:, 0].expand(1, 1, -1)
    return attention(q, q * 2, q * 3, mask > mask.min() if is_boolean else mask, 0.3, True)


def shared_query(x, attend):
    q = x[None, None]
    return attend(q, q * 2, q * 3, None, None, False) + attend(q, q * 3, q * 2, None, None, False)


def upcast_by_torch(x, is_boolean):
    q, mask = x.half()[None, None], x[:, 0].expand(1, 1, -1)
    return as_sdpa(q, q * 2, q * 3, mask > mask.min() if is_boolean else mask, 0.3, True)


@pytest.mark.parametrize(
    ("function", "expected", "gone"),
    [
        (filled_slices, None, "slice_scatter"),
        (lambda x: torch.roll(x, (-3, 2), (0, 1)), None, "roll"),
        (lambda x: x.unfold(0, 4, 4).unfold(1, 4, 4), None, "unfold"),
        (lambda x: torch.nn.functional.interpolate(x[None, None], None, 2.0, "nearest-exact"), None, "exact"),
        (lambda x: x.split([3, x.shape[0] - 3])[1] * 2, None, "split"),
        (partial(shared_query, attend=attention), partial(shared_query, attend=as_sdpa), "kiln"),
        (lambda x: x[-5:-1] + x[:-2].sum(0), None, "-"),
        (lambda x: x.view(x.shape[0], 2, -1) * 2, None, "-"),
        (partial(upcast_attention, is_boolean=True), partial(upcast_by_torch, is_boolean=True), "attention"),
        (partial(upcast_attention, is_boolean=False), partial(upcast_by_torch, is_boolean=False), "attention"),
    ],
    ids=[
        "slice_scatter",
        "roll",
        "unfold",
        "nearest-exact",
        "split",
        "shared query",
        "from the end",
        "size left open",
        "mask",
        "bias",
    ],
)
def test_what_tensorrt_cannot_convert_is_rewritten_to_the_same_values(function, expected, gone):
    module = lower(export(function, (16, 8))).graph_module
    calls = [f"{node.target}{node.args}" for node in module.graph.nodes if str(node.target).startswith("aten.")]
    assert [call for call in calls if gone in call] == []
    for rows in (16, 12, 28):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(module(x)[0], (expected or function)(x))


@pytest.mark.parametrize("upcast", [True, False], ids=["upcast", "native"])
@pytest.mark.parametrize("is_boolean", [True, False], ids=["mask", "bias"])
def test_a_query_whose_keys_are_all_hidden_gives_zeros_as_in_torch(is_boolean, upcast):
    def attend_earlier_keys(x, attend=attention):
        q, place = x.half()[None, None], torch.arange(x.shape[0])
        is_seen = place[:, None] > place
        return attend(q, q * 2, q * 3, is_seen if is_boolean else is_seen.half().log(), 0.3, upcast)

    x = torch.randn(12, 8)
    expected = attend_earlier_keys(x, as_sdpa)
    assert not expected[0, 0].any() and expected[0, 1].all()
    torch.testing.assert_close(lower(export(attend_earlier_keys, (16, 8))).graph_module(x)[0], expected)
