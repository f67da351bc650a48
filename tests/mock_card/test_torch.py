"""CUDA torch on the card: values, graphs and Triton. Tests share a process where they can, since each imports torch."""

import contextlib
import functools
import time

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from mock_card import ALLOCATORS, MB, Durations, MockCard, missing_requirement

pytestmark = [
    pytest.mark.torch_internals,
    pytest.mark.skipif(bool(missing_requirement()), reason=str(missing_requirement())),
]


def attention(backend, *tensors):
    with sdpa_kernel(backend if tensors[0].is_cuda else SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*tensors)


HEADS = [(2, 4, 64, 64), (2, 4, 77, 64), (2, 4, 77, 64)]
OPS = {
    "linear": (functional.linear, [(4, 64, 64), (32, 64), (32,)]),
    "convolution": (functional.conv2d, [(2, 8, 16, 16), (8, 8, 3, 3), (8,)]),
    "3D convolution": (functional.conv3d, [(2, 8, 4, 16, 16), (8, 8, 1, 2, 2)]),
    "depthwise": (functools.partial(functional.conv2d, groups=8), [(2, 8, 16, 16), (8, 1, 3, 3)]),
    "transposed": (functools.partial(functional.conv_transpose2d, stride=2), [(2, 8, 4, 4), (8, 4, 3, 3)]),
    "group norm": (lambda x: functional.group_norm(x, 2), [(2, 8, 4, 4)]),
    "layer norm": (lambda x: functional.layer_norm(x, (64,)), [(4, 64)]),
    "RMS norm": (lambda x, weight: functional.rms_norm(x, (64,), weight), [(4, 64), (64,)]),
    "a size that depends on values": (lambda x: x[x > 0], [(64,)]),
    "flash attention": (functools.partial(attention, SDPBackend.FLASH_ATTENTION), HEADS),
    "efficient attention": (functools.partial(attention, SDPBackend.EFFICIENT_ATTENTION), HEADS),
    "cuDNN attention": (functools.partial(attention, SDPBackend.CUDNN_ATTENTION), HEADS),
}


def errors_against_the_cpu():
    errors = {}
    for name, (op, shapes) in OPS.items():
        for dtype in (torch.float16, torch.bfloat16):
            tensors = [torch.randn(shape).to(dtype) for shape in shapes]
            actual, expected = op(*(each.cuda() for each in tensors)), op(*(each.float() for each in tensors))
            errors[name, str(dtype)] = float((actual.cpu() - expected).norm() / expected.norm())
    assert torch.empty(8, device="cuda").isnan().all(), "new memory is poisoned"
    return errors


def test_ops_give_the_cpus_values(mock_card):
    card = mock_card()
    errors = card.call(errors_against_the_cpu, env=ALLOCATORS["cudaMallocAsync"])
    assert {op: error for op, error in errors.items() if not error < 0.01} == {}
    assert card.counts().library_launches >= 8


def record(work, stream):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        work()
        graph.capture_begin(capture_error_mode="thread_local")
        output = work()
        graph.capture_end()
    return graph, output


def replay_then_free_the_workspace(card):
    matrix = torch.ones(8, 8, device="cuda")
    graph, output = record(lambda: matrix @ matrix + torch.zeros(MB, device="cuda")[0] + 1, torch.cuda.Stream())
    matrix.fill_(2)
    graph.replay()
    assert output.unique().tolist() == [8 * 2 * 2 + 1]
    pool_bytes, allocated = card.graph_pool_bytes(), torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    # torch 2.16 keeps no workspace for the stream, and has none to free.
    has_freed = torch.cuda.memory_allocated() < allocated
    assert has_freed or torch.__version__ >= "2.15"
    with pytest.raises(RuntimeError, match="illegal memory access") if has_freed else contextlib.nullcontext():
        graph.replay()
    return pool_bytes, has_freed


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_graph_replays_on_new_values_and_needs_its_workspace(tmp_path, allocator):
    card = MockCard(tmp_path)
    pool_bytes, has_freed = card.call(replay_then_free_the_workspace, card, env=ALLOCATORS[allocator])
    assert (pool_bytes >= 4 * MB) == (allocator == "cudaMallocAsync")
    assert card.violations() == ["a graph writes to a freed cuBLAS workspace"] * has_freed


def replay_on_a_freed_weight():
    total, weights = torch.ones(64, device="cuda"), [torch.ones(64, device="cuda")]
    graph, _ = record(lambda: total.add_(weights[0]), torch.cuda.Stream())
    weights.clear()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


def test_a_graph_does_not_keep_its_weights_alive(tmp_path):
    card = MockCard(tmp_path)
    card.call(replay_on_a_freed_weight, env=ALLOCATORS["cudaMallocAsync"])
    assert card.violations() == ["an illegal address in add_"]


def run_triton_kernels():
    from mock_card.triton_kernels import row_softmax

    rows = torch.randn(4, 64, device="cuda")
    output = torch.empty_like(rows)
    graph, _ = record(lambda: row_softmax[(4,)](rows, output, 64), torch.cuda.Stream())
    rows.mul_(3)
    graph.replay()
    torch.testing.assert_close(output, rows.softmax(-1))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        row_softmax[(5,)](rows, output, 64)


def test_triton_kernels_have_values_and_stay_within_their_tensors(tmp_path):
    card = MockCard(tmp_path)
    card.call(run_triton_kernels, env=ALLOCATORS["cudaMallocAsync"])
    [violation] = card.violations()
    assert violation.startswith("a fault in row_softmax: an illegal address")


def time_a_kernel():
    tensor = torch.ones(8, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    total = tensor.sum().item()
    return total, time.perf_counter() - start


def test_without_values_kernels_still_take_time_on_perf_counter(mock_card):
    total, seconds = mock_card(values=False, durations=Durations(kernel_us=1000e6)).call(time_a_kernel)
    assert (total, seconds) == (0, pytest.approx(1000, abs=100))
