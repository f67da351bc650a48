"""Devices that a user or a reproducer names."""

import torch

from .context import CommandError


def usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise CommandError(f"The device {name} cannot be used here: {reason}.") from error
