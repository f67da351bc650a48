"""All that the runtime asks of ComfyUI, and so the one place where its versions differ."""

import contextlib
import html
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
import comfy.model_management
import comfy.ops
import torch

from ..contract.messages import Setup

OVERRIDE = "optimized_attention_override"
CORE_COMPILE = "torch.compile"
Interrupt: type[BaseException] = comfy.model_management.InterruptProcessingException
check_interrupt: Callable[[], None] = comfy.model_management.throw_exception_if_processing_interrupted

LOADER_ATTRIBUTES = frozenset(
    {
        "comfy_cast_weights",
        "prev_comfy_cast_weights",
        "comfy_force_cast_weights",
        "comfy_patched_weights",
        "comfy_need_lazy_init_bias",
        "weight_function",
        "bias_function",
        "seed_key",
        "_prefetch",
        "_v",
    }
)
"""What ComfyUI notes on a layer about where its weights are and how they are patched."""
_LOADER_PREFIXES = ("_v_", "_pin", "_comfy_graph")
_LOADER_SUFFIXES = ("_lowvram_function", "_comfy_model_dtype")

_EXACT_ATTENTION = {f"attention_{name}" for name in ("basic", "sub_quad", "split", "pytorch", "xformers", "flash")}
_OLDEST_TORCH = "2.8"
_NEEDED = {comfy.ops: ("cast_bias_weight", "uncast_bias_weight", "run_every_op"), comfy_attention: ("wrap_attn",)}


def not_understood() -> str | None:
    """Why this ComfyUI or its torch is too old or too new for Kiln, if it is."""
    if torch.__version__ < _OLDEST_TORCH:
        return f"Kiln needs torch {_OLDEST_TORCH} or newer, and this is {torch.__version__}"
    for module, names in _NEEDED.items():
        for name in names:
            if not hasattr(module, name):
                return f"this ComfyUI has no {module.__name__}.{name}; update Kiln and ComfyUI"
    return None


def is_loader_attribute(name: str) -> bool:
    return name in LOADER_ATTRIBUTES or name.startswith(_LOADER_PREFIXES) or name.endswith(_LOADER_SUFFIXES)


def attention_function() -> Any:
    return comfy_attention.optimized_attention


def attention_is_special(options: dict[str, Any] | None, has_bool_mask: bool) -> bool:
    """Whether the user's attention does more than exact attention does, as SageAttention and overrides may."""
    if options is not None and OVERRIDE in options:
        return True
    name = getattr(comfy_attention.optimized_attention, "__name__", "")
    # ComfyUI's other kernels each read a boolean mask in a way of their own.
    return name != "attention_pytorch" if has_bool_mask else name not in _EXACT_ATTENTION


def has_cuda() -> bool:
    return bool(comfy.model_management.get_torch_device().type == "cuda")


def obstacle_to_cuda_graphs() -> str:
    """What this server would have to be started with, if anything."""
    # Under cudaMallocAsync a recording that fails aborts the process.
    if torch.cuda.get_allocator_backend() != "native":
        return "CUDA graphs need --disable-cuda-malloc"
    # ComfyUI's other kernels look at free memory, or have never been recorded.
    if comfy_attention.optimized_attention is not comfy_attention.attention_pytorch:
        return "CUDA graphs need --use-pytorch-cross-attention"
    return ""


def plain_layer_class(name: str) -> type:
    found: type = getattr(comfy.ops.disable_weight_init, name)
    return found


def is_paged(layer: torch.nn.Module) -> bool:
    """Whether dynamic VRAM brings this layer's weights in for each call."""
    return "_v" in vars(layer)


@contextlib.contextmanager
def without_patches(layer: torch.nn.Module) -> Iterator[None]:
    """Hide the functions that ComfyUI applies to this layer's weights at each call."""
    own = vars(layer)
    patches = {name: own[name] for name in ("weight_function", "bias_function") if own.get(name)}
    own.update({name: [] for name in patches})
    try:
        yield
    finally:
        own.update(patches)


def borrow_weights(
    layer: torch.nn.Module, dtype: torch.dtype, device: torch.device
) -> tuple[list[torch.Tensor | None], Callable[[], None] | None]:
    """Weight and bias as the layer itself would take them, and what to call once they have been used."""
    weight, bias, ticket = comfy.ops.cast_bias_weight(
        layer, dtype=dtype, device=device, bias_dtype=dtype, offloadable=True
    )

    def give_back() -> None:
        comfy.ops.uncast_bias_weight(layer, weight, bias, ticket)

    stream = ticket[0] if isinstance(ticket, tuple) else ticket
    if stream is None:
        # Paged weights stay pinned until they are given back.
        return [weight, bias], give_back
    # The next layer's weights may arrive in the same buffer.
    copies = [None if tensor is None else tensor.clone() for tensor in (weight, bias)]
    give_back()
    return copies, None


def is_capturing(device: torch.device) -> bool:
    """Whether ComfyUI is recording a CUDA graph of its own, which would keep addresses that are not Kiln's to give."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def compiles_fp8(device: torch.device) -> bool:
    return device.type == "cpu" or bool(comfy.model_management.supports_fp8_compute(device))


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc", "resource_exhausted")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(w in str(error).lower() for w in words)


def empty_device_cache() -> None:
    comfy.model_management.soft_empty_cache()


def free_device_bytes(device: torch.device) -> int:
    """What another process could have, so without the blocks that torch keeps for this one."""
    total, kept = comfy.model_management.get_free_memory(device, torch_free_too=True)
    return int(total - kept)


def make_room(device: torch.device, size: int) -> None:
    """Only the thread that runs prompts may call this."""
    comfy.model_management.free_memory(size, device)
    empty_device_cache()


@contextlib.contextmanager
def reserving_memory(size: int) -> Iterator[None]:
    """Make ComfyUI leave this much more device memory free when it loads models."""
    comfy.model_management.EXTRA_RESERVED_VRAM += size
    try:
        yield
    finally:
        comfy.model_management.EXTRA_RESERVED_VRAM -= size


def _server() -> Any:
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def is_idle() -> bool:
    server = _server()
    return server is None or bool(server.prompt_queue.get_tasks_remaining() == 0)


def ask_to_unload_models() -> None:
    if server := _server():
        server.prompt_queue.set_flag("unload_models", True)


def prompt_id() -> str | None:
    return getattr(_server(), "last_prompt_id", None)


def show_on_node(node_id: str | None, text: str) -> None:
    if node_id is not None and (server := _server()):
        # Some front ends show this text as HTML.
        server.send_progress_text(html.escape(text, quote=False), node_id)


def version() -> str:
    return str(getattr(sys.modules.get("comfyui_version"), "__version__", "unknown"))


def worker_setup(device: torch.device) -> Setup:
    """Text arguments are left out: they are paths and addresses, and would end up in reproducers."""
    from comfy.cli_args import args

    arguments: dict[str, Any] = {
        name: value for name, value in vars(args).items() if isinstance(value, (bool, int, float))
    }
    arguments["fast"] = sorted(feature.value for feature in args.fast or ())
    arguments["cpu"] = device.type == "cpu"
    return {"comfyui": str(Path(comfy.ops.__file__).parents[1]), "arguments": arguments}
