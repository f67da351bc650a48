"""ComfyUI's prompt queue, its Cancel button and the text on its nodes."""

import html
import sys
from collections.abc import Callable
from typing import Any

import comfy.model_management

Interrupt: type[BaseException] = comfy.model_management.InterruptProcessingException
check_interrupt: Callable[[], None] = comfy.model_management.throw_exception_if_processing_interrupted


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


def running_prompt() -> dict[str, Any]:
    """Its nodes by their ids, in the API's format. Empty between prompts."""
    running = list(server.prompt_queue.currently_running.values()) if (server := _server()) else []
    nodes: dict[str, Any] = running[0][2] if running else {}
    return nodes


def running_node() -> object:
    """Differs for each execution of a node."""
    from comfy_execution.utils import get_executing_context

    return get_executing_context()


def show_on_node(node_id: str | None, text: str) -> None:
    if node_id is not None and (server := _server()):
        # Some front ends show this text as HTML.
        server.send_progress_text(html.escape(text, quote=False), node_id)
