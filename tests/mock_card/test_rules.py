"""Each of the driver's checks fires, with CUDA's error, and lawful code passes them all."""

import ctypes
from ctypes import byref, c_size_t

import pytest

from mock_card import MockCard, missing_requirement
from mock_card import raw_cuda as cuda

pytestmark = pytest.mark.skipif(bool(missing_requirement()), reason=str(missing_requirement()))


def in_capture(action, mode=cuda.THREAD_LOCAL):
    def scenario():
        stream, memory, earlier_event = cuda.new_stream(), cuda.allocate(64), cuda.record_event()
        with cuda.capture(stream, mode) as graph:
            action(stream=stream, memory=memory, earlier_event=earlier_event)
        return graph, memory

    return scenario


def fork(stream, **_):
    other = cuda.new_stream()
    cuda.call("cudaStreamWaitEvent", other, cuda.record_event(stream), 0)
    cuda.launch(other)
    return other


def fork_and_join(stream, **_):
    cuda.call("cudaStreamWaitEvent", stream, cuda.record_event(fork(stream)), 0)


def multiply(stream, workspace):
    handle = cuda.create("cublasCreate_v2")
    cuda.call("cublasSetStream_v2", handle, stream)
    cuda.call("cublasSetWorkspace_v2", handle, workspace, c_size_t(64))
    with cuda.capture(stream) as graph:
        cuda.call("cublasGemmEx", handle)
    return graph


def replay_with_freed_workspace():
    workspace = cuda.allocate(64)
    graph = multiply(cuda.new_stream(), workspace)
    cuda.replay(graph)
    cuda.free(workspace)
    assert cuda.allocate(64).value == workspace.value, "the address is live again, and another's"
    cuda.replay(graph)


def replay_on_freed_memory():
    graph, memory = in_capture(lambda stream, memory, **_: cuda.copy(memory, memory, 64, stream))()
    cuda.free(memory)
    cuda.replay(graph)


def free_twice():
    memory = cuda.allocate(64)
    cuda.free(memory)
    cuda.free(memory)


def with_a_graph_in_capture(action):
    def scenario():
        graph, _ = in_capture(lambda stream, **_: cuda.launch(stream))()
        in_capture(lambda stream, **_: action(graph, stream))()

    return scenario


def malloc(**_):
    cuda.create("cudaMalloc", c_size_t(64))


# By the violation's text: the error code, which is 0 where CUDA itself says nothing, and what breaks the rule.
BROKEN = {
    "cudaMalloc in a capture": (900, in_capture(malloc)),
    "cudaFree in a capture": (900, in_capture(lambda memory, **_: cuda.call("cudaFree", memory))),
    "cudaHostAlloc in a capture": (900, in_capture(lambda **_: cuda.pinned(64))),
    "cudaMemcpy in a capture": (
        900,
        in_capture(lambda memory, **_: cuda.call("cudaMemcpy", memory, memory, c_size_t(8), cuda.INFERRED_DIRECTION)),
    ),
    "cublasCreate in a capture": (1, in_capture(lambda **_: cuda.create("cublasCreate_v2"))),
    "cudnnCreate in a capture": (1001, in_capture(lambda **_: cuda.create("cudnnCreate"))),
    "a device sync in a capture": (900, in_capture(lambda **_: cuda.call("cudaDeviceSynchronize"), cuda.RELAXED)),
    "a sync or query of a capturing stream": (
        900,
        in_capture(lambda stream, **_: cuda.call("cudaStreamSynchronize", stream)),
    ),
    "a stream's sync or query in a capture": (900, in_capture(lambda **_: cuda.call("cudaStreamQuery", None))),
    "a sync or query of a captured event": (
        907,
        in_capture(lambda stream, **_: cuda.call("cudaEventQuery", cuda.record_event(stream))),
    ),
    "an event's sync or query in a capture": (
        900,
        in_capture(lambda earlier_event, **_: cuda.call("cudaEventSynchronize", earlier_event)),
    ),
    "the default stream waits for a captured event": (
        906,
        in_capture(lambda stream, **_: cuda.call("cudaStreamWaitEvent", None, cuda.record_event(stream), 0)),
    ),
    "a capture waits for an event from outside it": (
        905,
        in_capture(lambda stream, earlier_event, **_: cuda.call("cudaStreamWaitEvent", stream, earlier_event, 0)),
    ),
    "a capture ends with unjoined work": (904, in_capture(fork)),
    "a capture of the default stream, or of a capturing one": (
        900,
        lambda: cuda.call("cudaStreamBeginCapture", None, cuda.THREAD_LOCAL),
    ),
    "a capture ends where it did not begin": (
        903,
        lambda: cuda.call("cudaStreamEndCapture", cuda.new_stream(), byref(ctypes.c_void_p())),
    ),
    "a capture frees memory from outside it": (1, in_capture(lambda stream, memory, **_: cuda.free(memory, stream))),
    "a running capture's memory is freed outside it": (
        0,
        in_capture(lambda stream, **_: cuda.free(cuda.allocate(64, stream))),
    ),
    "a capture copies pageable memory": (
        0,
        in_capture(lambda stream, memory, **_: cuda.copy(memory, b"pageable", 8, stream)),
    ),
    "a launch beside a running capture": (0, in_capture(lambda **_: cuda.launch())),
    "a graph launch in a capture": (900, with_a_graph_in_capture(cuda.replay)),
    "destroying a graph in a capture": (
        900,
        with_a_graph_in_capture(lambda graph, _: cuda.call("cudaGraphDestroy", graph)),
    ),
    "a graph writes to a freed cuBLAS workspace": (700, replay_with_freed_workspace),
    "a copy or fill outside an allocation": (1, replay_on_freed_memory),
    "a free of what is not allocated": (1, free_twice),
    "a launch's shape is beyond the card's limits": (9, lambda: cuda.launch(grid=(1, 65536, 1))),
    "a module is loaded with no current context": (201, lambda: cuda.create("cuModuleLoadData", b"not a cubin")),
    "the mock does not model cudaProfilerStart": (801, lambda: cuda.call("cudaProfilerStart")),
}


def break_rule(rule):
    return cuda.error_code(BROKEN[rule][1])


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_rule_is_reported(tmp_path, rule):
    card = MockCard(tmp_path)
    assert card.call(break_rule, rule) == BROKEN[rule][0]
    assert card.violations() == [rule]


def keep_the_rules():
    in_capture(malloc, cuda.RELAXED)()
    cuda.replay(in_capture(fork_and_join)()[0])
    cuda.replay(multiply(cuda.new_stream(), cuda.allocate(64)))


def test_lawful_captures_break_no_rule(mock_card):
    card = mock_card()
    card.call(keep_the_rules)
    assert (card.counts().captures, card.counts().graph_launches, card.counts().graph_nodes) == (3, 2, 2)


def end_a_capture_after_an_error():
    stream = cuda.new_stream()
    with cuda.capture(stream):
        assert cuda.error_code(malloc) == 900
        assert cuda.error_code(cuda.launch, stream) == 901


def code_of_an_invalidated_capture():
    return cuda.error_code(end_a_capture_after_an_error)


def test_a_capture_that_broke_a_rule_gives_no_graph(tmp_path):
    assert MockCard(tmp_path).call(code_of_an_invalidated_capture) == 901
