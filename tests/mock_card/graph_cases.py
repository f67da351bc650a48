"""What the server's store of CUDA graphs must do. Each case runs on the card, and asserts."""

import contextlib
import gc
import weakref

import torch

from support.comfy import import_comfyui
from support.pack import import_pack

CASES = []


def chain(tensors):
    rows, *weights = tensors
    for weight in weights:
        rows = torch.tanh(rows @ weight)
    return [rows]


def launches_in(calls, graphs, weights, program=chain, rows=2, need=1 << 20):
    """Each result is kept until the last call is over, and must be the program's own."""
    inputs, results, launches = torch.randn(calls, rows, len(weights[0]), device="cuda"), [], 0
    for given in inputs:
        key = graphs.key(program, rows, weights)
        if (outputs := graphs.replay(key, [given])) is not None:
            launches += 1
        else:
            outputs = program([given, *weights])
            if graphs.is_due(key, 3):
                launches_in.obstacle = graphs.record(key, program, [given], weights, outputs, need)
        results.append(outputs[0])
    for given, result in zip(inputs, results, strict=True):
        assert torch.equal(result, program([given, *weights])[0])
    return launches


@CASES.append
def a_graph_follows_rewritten_weights_and_is_not_used_for_moved_ones(graphs, weights, card):
    assert launches_in(5, graphs, weights) == 2
    weights[0].mul_(2)
    assert launches_in(2, graphs, weights) == 2
    assert launches_in(3, graphs, [weights[0] * 2, *weights[1:]]) == 0


@CASES.append
def runs_at_other_sizes_drop_nothing(graphs, weights, card):
    """Dropping one graph would free the workspace of the others, which the card would report."""
    for rows, expected in ((2, 2), (4, 2), (4, 5), (2, 5)):
        assert launches_in(5, graphs, weights, rows=rows) == expected
        graphs.end_run()


@CASES.append
def a_program_that_waits_for_the_device_is_never_recorded(graphs, weights, card):
    before = card.counts().captures
    assert launches_in(5, graphs, weights, lambda tensors: [chain(tensors)[0] * float(tensors[0][0, 0])]) == 0
    assert "synchronizing" in launches_in.obstacle and card.counts().captures == before


@CASES.append
def a_graph_whose_replay_differs_is_dropped(graphs, weights, card):
    def skips_when_recorded(tensors):
        return [chain(tensors)[0] + torch.cuda.is_current_stream_capturing()]

    assert launches_in(5, graphs, weights, skips_when_recorded) == 0
    assert "a replay is off" in launches_in.obstacle


@CASES.append
def nothing_is_recorded_without_room_to_spare(graphs, weights, card):
    card.occupy((torch.cuda.mem_get_info()[0] >> 20) - 500)
    assert launches_in(5, graphs, weights) == 0 and "push weights off" in launches_in.obstacle
    card.occupy(0)
    graphs.end_run()
    assert launches_in(2, graphs, weights) == 1


@CASES.append
def small_graphs_outlast_a_decode_and_large_ones_give_all_memory_back(graphs, weights, card):
    import comfy.model_management as management

    from comfyui_kiln.runtime import host

    device = torch.device("cuda", 0)
    host.when_memory_is_short(graphs.give_back)
    launches_in(3, graphs, weights)
    management.free_memory(management.get_free_memory(device) + 1, device)
    assert launches_in(40, graphs, weights) == 40
    launches_in(3, graphs, weights, rows=1 << 16, need=1 << 30)
    buffers = [weakref.ref(graph.buffers) for graph in graphs._graphs.values()]
    assert (card.graph_pool_bytes() > 0) == (torch.cuda.get_allocator_backend() == "cudaMallocAsync")
    management.free_memory(management.get_free_memory(device) + 1, device)
    gc.collect()
    assert [each() for each in buffers] == [None, None] and card.graph_pool_bytes() == 0
    assert launches_in(4, graphs, weights) == 1


@CASES.append
def graphs_that_are_dropped_before_they_pay_are_recorded_ever_later(graphs, weights, card):
    launches = []
    for _ in range(3):
        launches.append(launches_in(7, graphs, weights))
        graphs.clear()
    assert launches == [4, 1, 0]


def run_all(card):
    import_pack()
    import_comfyui()
    from comfy.cli_args import args

    args.cpu = False
    from comfyui_kiln.runtime.graphs.cuda_graphs import CudaGraphs

    for case in CASES:
        graphs = CudaGraphs(lambda _: contextlib.nullcontext())
        case(graphs, list(torch.randn(5, 8, 8, device="cuda")), card)
        graphs.clear()
    return len(CASES)
