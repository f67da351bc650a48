"""Gives a process that has imported torch the card's clock, and values for its kernels."""

import ctypes
import os
import time
import traceback

from . import driver, triton_launches

_STACK_DEPTH = 14


@ctypes.CFUNCTYPE(None)
def _print_stack():
    traceback.print_stack(limit=_STACK_DEPTH)


def install(torch):
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "0").startswith("0"):
        return
    time.perf_counter = driver.now
    driver.on_violation(_print_stack)
    values = ctypes.PyDLL(os.environ["MOCK_CARD_VALUES_LIBRARY"])
    values.mock_card_watch_caching_allocator()
    if driver.has_values():
        values.mock_card_compute_values()
        driver.on_triton_launch(triton_launches.launch)
