import gc
import weakref
from unittest import mock

import pytest
import torch

from card.graphs import recordable
from support.comfy import import_comfyui

import_comfyui()

import comfy.model_management as management  # noqa: E402

from comfyui_kiln.runtime import host  # noqa: E402
from comfyui_kiln.runtime.dispatch.cuda_graphs import CudaGraphs  # noqa: E402
from comfyui_kiln.worker import rehearsal  # noqa: E402
from support.build_requests import request_for  # noqa: E402


def chain(tensors):
    rows, *weights = tensors
    for weight in weights:
        rows = torch.tanh(rows @ weight)
    return [rows]


@pytest.fixture
def graphs():
    with recordable():
        yield CudaGraphs()


@pytest.fixture
def weights():
    return list(torch.randn(5, 8, 8))


def replays_in(calls, graphs, weights, program=chain):
    """Each result is kept until the last call is over, and must be the program's own."""
    before, inputs = graphs.replays, torch.randn(calls, 2, 8)
    results = [graphs.run(program, "sizes", [rows, *weights], 1)[0] for rows in inputs]
    for rows, result in zip(inputs, results, strict=True):
        assert torch.equal(result, program([rows, *weights])[0])
    return graphs.replays - before


def test_a_graph_follows_weights_that_are_rewritten_and_is_not_used_for_weights_that_have_moved(graphs, weights):
    assert replays_in(5, graphs, weights) == 2
    weights[0].mul_(2)
    assert replays_in(2, graphs, weights) == 2
    assert replays_in(3, graphs, [weights[0] * 2, *weights[1:]]) == 0


def test_a_graph_outlasts_a_run_that_used_it_and_no_other(graphs, weights):
    replays_in(3, graphs, weights)
    graphs.end_run()
    assert replays_in(1, graphs, weights) == 1
    graphs.end_run()
    graphs.end_run()
    assert replays_in(1, graphs, weights) == 0


def test_a_program_that_waits_for_the_device_is_never_recorded(graphs, weights):
    assert replays_in(5, graphs, weights, lambda tensors: [chain(tensors)[0] * float(tensors[0][0, 0])]) == 0
    assert "synchronizing" in graphs.failure


def test_a_graph_whose_replay_differs_is_dropped(graphs, weights):
    def reads_on_the_host(tensors):
        return [chain(tensors)[0] + tensors[0].tolist()[0][0]]

    assert replays_in(5, graphs, weights, reads_on_the_host) == 0
    assert "a replay is off" in graphs.failure


def test_graphs_go_when_comfyui_is_short_of_memory_and_come_back(graphs, weights):
    replays_in(3, graphs, weights)
    (buffer,) = (weakref.ref(graph.buffers.outputs[0]) for graph in graphs._graphs.values())
    host.when_memory_is_short(graphs.clear)
    card = torch.device("cuda", 0)
    with mock.patch.object(
        management, "get_free_memory", lambda _, torch_free_too=False: (100, 0) if torch_free_too else 100
    ):
        management.free_memory(99, card)
        assert replays_in(1, graphs, weights) == 1
        management.free_memory(101, card)
    gc.collect()
    assert buffer() is None
    assert replays_in(4, graphs, weights) == 1


def test_the_worker_rehearses_at_the_trials_size_and_fails_on_a_wrong_replay(graphs, tmp_path, monkeypatch):
    def rehearse(program):
        monkeypatch.setattr(rehearsal.backends, "backend", lambda _: mock.Mock(load=lambda *_: program))
        request = request_for(torch.nn.Linear(8, 8, bias=False), input=(1, 4096, 8))
        task = {"request": request, "backend": "", "handle": {}, "int8_copies": [], "rehearsed_shapes": [[1, 2, 8]]}
        rehearsal.run(task, tmp_path, lambda stage: None)

    shapes = set()
    rehearse(lambda tensors: shapes.add(tensors[0].shape) or chain(tensors))
    assert shapes == {(1, 2, 8)}
    with pytest.raises(RuntimeError, match="a replay is off"):
        rehearse(lambda tensors: [chain(tensors)[0] + tensors[0].tolist()[0][0][0]])
