"""ComfyUI inside the worker, imported with the server's arguments."""

import contextlib
import os
import sys
from collections.abc import Iterator
from unittest import mock

import torch

from ..backends.described_card import answering_for
from ..contract import packs
from ..contract.card import Card
from ..contract.messages import Setup


def start(setup: Setup) -> None:
    if setup["comfyui"] is None:
        return
    sys.path.insert(0, setup["comfyui"])
    packs.FOLDERS[:] = setup.get("pack_folders", [os.path.join(setup["comfyui"], "custom_nodes")])
    packs.offer_packs()
    from comfy import cli_args

    arguments = dict(setup["arguments"])
    arguments["fast"] = {cli_args.PerformanceFeature(name) for name in arguments.get("fast", ())}
    vars(cli_args.args).update(arguments)
    with _as_on(setup["card"]) if "card" in setup else contextlib.nullcontext():
        # An import that fails here costs one failure, not one per region.
        import comfy.ldm.modules.attention  # noqa: F401


@contextlib.contextmanager
def _as_on(card: Card) -> Iterator[None]:
    """ComfyUI chooses its attention and its workarounds while it is imported, and must choose as the server did."""
    with (
        answering_for(card, 0),
        mock.patch.object(torch.cuda, "is_available", return_value=True) as is_available,
        mock.patch.object(torch.cuda, "device_count", return_value=1),
    ):
        yield
    # For modules that have imported the function itself meanwhile.
    is_available.return_value = False
