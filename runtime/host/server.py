"""ComfyUI's prompt queue, its Cancel button and the text on its nodes."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import comfy.model_management

Interrupt: type[BaseException] = comfy.model_management.InterruptProcessingException
check_interrupt: Callable[[], None] = comfy.model_management.throw_exception_if_processing_interrupted

_KEPT_TEXTS = 256
_texts: dict[str, str] = {}
_texts_lock = threading.Lock()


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


def _running_item() -> Any:
    running = list(server.prompt_queue.currently_running.values()) if (server := _server()) else []
    return running[0] if running else (None, None, {}, {})


def running_prompt() -> dict[str, Any]:
    """Its nodes by their ids, in the API's format. Empty between prompts."""
    nodes: dict[str, Any] = _running_item()[2]
    return nodes


def running_node() -> object:
    """Differs for each execution of a node."""
    from comfy_execution.utils import get_executing_context

    return get_executing_context()


def address_of(node_id: str) -> str:
    """Of a node of the running prompt. Ids repeat from workflow to workflow, so the editor's id of that comes first."""
    found: Any = _running_item()[3]
    for name in ("extra_pnginfo", "workflow", "id"):
        found = found.get(name) if isinstance(found, dict) else None
    return f"{found if isinstance(found, str) else ''}/{node_id}"


def show_on_node(address: str | None, text: str) -> None:
    """ComfyUI's own progress text would land on the node of that id in whichever workflow is open."""
    if address is not None and (server := _server()):
        with _texts_lock:
            _texts.pop(address, None)
            _texts[address] = text
            if len(_texts) > _KEPT_TEXTS:
                del _texts[next(iter(_texts))]
        server.send_sync("kiln.text", {"address": address, "text": text})


def node_texts() -> dict[str, str]:
    """By address, the latest last, for an editor that has just been opened."""
    with _texts_lock:
        return dict(_texts)
