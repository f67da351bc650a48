"""Lets Inductor and Triton compile for a card that they know only from a description."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.runtime.hints import DeviceProperties

from ...contract import digest
from ...contract.card import Card
from ..described_card import answering_for


@contextlib.contextmanager
def sparing_tritons_driver(card: Card) -> Iterator[None]:
    """Leaves Triton's driver unstarted unless a kernel is timed. Triton's compiler needs only the architecture.

    At its start the driver opens the device, and builds a module with a C compiler and Python's headers.
    """
    with (
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: digest(card).upper()),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
    ):
        yield


@contextlib.contextmanager
def compiling_for(card: Card, index: int) -> Iterator[None]:
    with (
        answering_for(card, index),
        config.patch(joint_graph_constant_folding=False),  # that pass computes with real tensors
        # These hold torch's functions from before they were replaced.
        mock.patch.object(CudaInterface, "get_device_properties", staticmethod(torch.cuda.get_device_properties)),
        mock.patch.object(CudaInterface, "current_device", staticmethod(torch.cuda.current_device)),
        mock.patch.object(CudaInterface, "is_bf16_supported", staticmethod(torch.cuda.is_bf16_supported)),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", torch.cuda.get_device_properties),
        sparing_tritons_driver(card),
    ):
        DeviceProperties.create.cache_clear()
        try:
            yield
        finally:
            DeviceProperties.create.cache_clear()
