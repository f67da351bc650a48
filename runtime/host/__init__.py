"""What differs between ComfyUI's versions? All that the runtime asks of ComfyUI goes through here."""

from .attention import OVERRIDE, attention_function, attention_is_special
from .device import (
    compiles_fp8,
    empty_device_cache,
    free_device_bytes,
    has_cuda,
    is_capturing,
    is_out_of_memory,
    make_room,
    obstacle_to_cuda_graphs,
    reserving_memory,
)
from .layers import borrow_weights, is_loader_attribute, is_paged, plain_layer_class, without_patches
from .server import Interrupt, ask_to_unload_models, check_interrupt, is_idle, prompt_id, show_on_node
from .versions import not_understood, version, worker_setup

__all__ = [
    "OVERRIDE",
    "Interrupt",
    "ask_to_unload_models",
    "attention_function",
    "attention_is_special",
    "borrow_weights",
    "check_interrupt",
    "compiles_fp8",
    "empty_device_cache",
    "free_device_bytes",
    "has_cuda",
    "is_capturing",
    "is_idle",
    "is_loader_attribute",
    "is_out_of_memory",
    "is_paged",
    "make_room",
    "not_understood",
    "obstacle_to_cuda_graphs",
    "plain_layer_class",
    "prompt_id",
    "reserving_memory",
    "show_on_node",
    "version",
    "without_patches",
    "worker_setup",
]
