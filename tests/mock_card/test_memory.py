"""The card's size, who shares it, and the pool of graphs."""

from ctypes import byref, c_int, c_size_t, c_uint64

import pytest

from mock_card import MB
from mock_card import raw_cuda as cuda

CONTEXT_MB = 200
OUT_OF_MEMORY, NO_DEVICE = 2, 100


def fits(megabytes):
    return cuda.error_code(cuda.allocate, megabytes * MB) != OUT_OF_MEMORY


def fits_beside_own(card, own_mb, megabytes):
    assert fits(own_mb)
    return card.call(fits, megabytes)


def test_processes_on_one_card_share_its_memory_until_they_end(mock_card):
    card, other = (mock_card(size_mb=1000, values=False) for _ in range(2))
    rest = 1000 - 2 * CONTEXT_MB - 500
    assert card.call(fits_beside_own, card, 500, rest)
    assert not card.call(fits_beside_own, card, 500, rest + 1)
    assert card.call(fits_beside_own, other, 500, 1000 - CONTEXT_MB)
    assert card.used_bytes() == 0


def test_another_program_takes_memory(mock_card):
    card = mock_card(size_mb=1000, values=False)
    assert card.call(fits, 800)
    card.occupy(1)
    assert not card.call(fits, 800)


def reserve_and_free(times, gigabytes):
    address, size, addresses = c_uint64(), c_size_t(gigabytes << 30), set()
    for _ in range(times):
        cuda.call("cuMemAddressReserve", byref(address), size, c_size_t(0), c_uint64(0), c_uint64(0))
        addresses.add(address.value)
        cuda.call("cuMemAddressFree", address, size)
    return addresses


def test_freed_addresses_serve_again(mock_card):
    """ComfyUI reserves this much for each stream in each node, and the card has 2 TB of addresses."""
    assert len(mock_card().call(reserve_and_free, 200, 16)) == 1


def count_devices():
    return cuda.error_code(cuda.call, "cudaGetDeviceCount", byref(c_int()))


def test_a_process_can_be_denied_the_card(mock_card):
    card = mock_card()
    assert card.call(count_devices) == 0
    assert card.call(count_devices, env={"CUDA_VISIBLE_DEVICES": "-1"}) == NO_DEVICE


def graph_with_temporaries(*megabytes):
    stream = cuda.new_stream()
    with cuda.capture(stream) as graph:
        for size in megabytes:
            cuda.free(cuda.allocate(size * MB, stream), stream)
    return graph


def follow_the_pool(card, trim):
    def pool_mb():
        assert card.used_bytes() - card.graph_pool_bytes() == CONTEXT_MB * MB
        return card.graph_pool_bytes() / MB

    small, large = graph_with_temporaries(10, 10, 5), graph_with_temporaries(30)
    assert pool_mb() == 0, "a capture takes addresses only"
    cuda.replay(small)
    assert pool_mb() == 10, "the graph's peak"
    cuda.replay(large)
    assert pool_mb() == 30, "graphs share the pool"
    cuda.call("cudaGraphDestroy", large)
    cuda.call("cudaDeviceSynchronize")
    assert pool_mb() == 30
    cuda.call(trim, 0)
    assert pool_mb() == 0
    cuda.replay(small)
    return pool_mb()


@pytest.mark.parametrize("trim", ["cuDeviceGraphMemTrim", "cudaDeviceGraphMemTrim"])
def test_only_a_trim_releases_the_pool_of_graphs(mock_card, trim):
    card = mock_card()
    assert card.call(follow_the_pool, card, trim) == 10


def trim_around_a_free(card):
    stream = cuda.new_stream()
    with cuda.capture(stream) as graph:
        output = cuda.allocate(8 * MB, stream)
    cuda.replay(graph)
    cuda.replay(graph)
    cuda.call("cudaGraphDestroy", graph)
    cuda.call("cudaDeviceGraphMemTrim", 0)
    held = card.graph_pool_bytes()
    cuda.free(output)
    cuda.call("cudaDeviceGraphMemTrim", 0)
    return held, card.graph_pool_bytes()


def test_a_trim_leaves_a_graphs_output_until_that_is_freed(mock_card):
    card = mock_card()
    assert card.call(trim_around_a_free, card) == (8 * MB, 0)


def replay_a_graph_of(megabytes):
    return cuda.error_code(cuda.replay, graph_with_temporaries(megabytes))


def test_a_graph_that_does_not_fit_fails_at_its_launch(mock_card):
    card = mock_card(size_mb=300, values=False)
    assert [card.call(replay_a_graph_of, size) for size in (100, 101)] == [0, OUT_OF_MEMORY]
