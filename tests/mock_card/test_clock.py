"""The virtual clock. Tasks here take hundreds of seconds on it, beside which the host's real time is nothing."""

import pytest

from mock_card import MB, Durations
from mock_card import raw_cuda as cuda

NOT_READY = 600
KERNEL_S, LIBRARY_S, COPY_S = 1000, 3000, 5000
SLOW = Durations(KERNEL_S * 1e6, LIBRARY_S * 1e6, link_gb_per_s=MB / COPY_S / 1e9)


def three_kernels():
    for _ in range(3):
        cuda.launch()


def a_kernel_and_a_product():
    cuda.launch()
    cuda.call("cublasGemmEx", cuda.create("cublasCreate_v2"))


def kernels_on_two_streams():
    cuda.launch()
    cuda.launch(cuda.new_stream())


def a_copy_beside_a_kernel():
    stream = cuda.new_stream()
    cuda.copy(cuda.allocate(MB), cuda.pinned(MB), MB, stream)
    cuda.launch()
    return stream


def a_kernel_that_waits_for_a_copy():
    cuda.call("cudaStreamWaitEvent", None, cuda.record_event(a_copy_beside_a_kernel()), 0)
    cuda.launch()


def a_pageable_copy():
    cuda.copy(cuda.allocate(MB), bytes(MB), MB)


def two_replays_of_two_kernels():
    stream = cuda.new_stream()
    with cuda.capture(stream) as graph:
        cuda.launch(stream)
        cuda.launch(stream)
    cuda.replay(graph)
    cuda.replay(graph)


def more_kernels_than_the_queue_holds():
    for _ in range(1024 + 2):
        cuda.launch()


def time_on_host(name):
    from on_mock_card.driver import now

    start = now()
    globals()[name]()
    queued = now()
    cuda.call("cudaDeviceSynchronize")
    return queued - start, now() - start


@pytest.mark.parametrize(
    ("work", "until_queued", "until_done"),
    [
        (three_kernels, 0, 3 * KERNEL_S),
        (a_kernel_and_a_product, 0, KERNEL_S + LIBRARY_S),
        (kernels_on_two_streams, 0, 2 * KERNEL_S),
        (a_copy_beside_a_kernel, 0, COPY_S),
        (a_kernel_that_waits_for_a_copy, 0, COPY_S + KERNEL_S),
        (a_pageable_copy, COPY_S, COPY_S),
        (two_replays_of_two_kernels, 0, 4 * KERNEL_S),
        (more_kernels_than_the_queue_holds, 2 * KERNEL_S, 1026 * KERNEL_S),
    ],
)
def test_the_host_runs_ahead_until_it_waits(mock_card, work, until_queued, until_done):
    seconds = mock_card(durations=SLOW).call(time_on_host, work.__name__)
    assert seconds == pytest.approx((until_queued, until_done), abs=100)


def time_by_events(card):
    card.set_durations(SLOW)
    cuda.launch()
    start = cuda.record_event()
    three_kernels()
    end = cuda.record_event()
    cuda.call("cudaEventSynchronize", start)
    assert cuda.error_code(cuda.call, "cudaEventQuery", end) == NOT_READY
    assert cuda.error_code(cuda.elapsed_ms, start, end) == NOT_READY
    cuda.call("cudaEventSynchronize", end)
    return cuda.elapsed_ms(start, end)


def test_events_follow_the_device_and_durations_can_change(mock_card):
    card = mock_card()
    assert card.call(time_by_events, card) == pytest.approx(3e3 * KERNEL_S)
