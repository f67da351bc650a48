"""What differs between ComfyUI's versions? All that the runtime asks of ComfyUI goes through here."""

from .allocations import follow_allocation_record, outside_allocation_record
from .attention import OVERRIDE, attention_function, attention_is_special, functions_behind_attention, int8_attention
from .bypass import as_addition, bypass_hooks, only_add_to_result
from .device import (
    compiles_fp8,
    empty_device_cache,
    free_device_bytes,
    has_cuda,
    has_room,
    is_device_fault,
    is_out_of_memory,
    make_room,
    reserving_memory,
)
from .graphs import is_capturing, obstacle_to_cuda_graphs, when_memory_is_short
from .layers import (
    borrow_weights,
    is_loader_attribute,
    is_paged,
    plain_layer_class,
    sparing_streamed_weights,
    without_patches,
)
from .paging import (
    Fetch,
    Residence,
    can_fetch,
    forget_streamed,
    is_on_pages,
    is_patched_in_buffer,
    is_prefetched,
    paged_place,
)
from .quantised import borrow_packed, is_quantised_layer, packed_parts, packing_of
from .server import (
    Interrupt,
    ask_to_unload_models,
    check_interrupt,
    is_idle,
    prompt_id,
    running_node,
    running_prompt,
    show_on_node,
)
from .streams import CopyStream
from .surroundings import Surroundings, surroundings
from .versions import comfyui_folder, not_understood, version, worker_setup

__all__ = [
    "OVERRIDE",
    "CopyStream",
    "Fetch",
    "Interrupt",
    "Residence",
    "Surroundings",
    "as_addition",
    "ask_to_unload_models",
    "attention_function",
    "attention_is_special",
    "borrow_packed",
    "borrow_weights",
    "bypass_hooks",
    "can_fetch",
    "check_interrupt",
    "comfyui_folder",
    "compiles_fp8",
    "empty_device_cache",
    "follow_allocation_record",
    "forget_streamed",
    "free_device_bytes",
    "functions_behind_attention",
    "has_cuda",
    "has_room",
    "int8_attention",
    "is_capturing",
    "is_device_fault",
    "is_idle",
    "is_loader_attribute",
    "is_on_pages",
    "is_out_of_memory",
    "is_paged",
    "is_patched_in_buffer",
    "is_prefetched",
    "is_quantised_layer",
    "make_room",
    "not_understood",
    "obstacle_to_cuda_graphs",
    "only_add_to_result",
    "outside_allocation_record",
    "packed_parts",
    "packing_of",
    "paged_place",
    "plain_layer_class",
    "prompt_id",
    "reserving_memory",
    "running_node",
    "running_prompt",
    "show_on_node",
    "sparing_streamed_weights",
    "surroundings",
    "version",
    "when_memory_is_short",
    "without_patches",
    "worker_setup",
]
