"""The clock by which both sides time a block."""

import time

import torch


def synchronised_clock(device: torch.device) -> float:
    """Waits for the device's queued work first."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
