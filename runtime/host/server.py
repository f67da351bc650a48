"""ComfyUI's prompt queue, its Cancel button and the text on its nodes."""

import sys
import threading
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

import comfy.model_management

Interrupt: type[BaseException] = comfy.model_management.InterruptProcessingException
check_interrupt: Callable[[], None] = comfy.model_management.throw_exception_if_processing_interrupted

_TAB = "kiln_tab"
_WIRES = ("model", "guider", "vae", "control_net", "upscale_model", "interp_model", "clip", "clip_vision")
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


def node_has_wires() -> bool:
    """Whether the running node takes anything from another. A loader does not, and runs none of what it loads."""
    inputs = running_prompt().get(getattr(running_node(), "node_id", ""), {}).get("inputs")
    return inputs is None or any(isinstance(value, list) for value in inputs.values())


def address_of(node_id: str) -> str:
    """Of a node of the running prompt. Ids repeat from workflow to workflow, and workflows from tab to tab."""
    workflow, tab = _extra_text("extra_pnginfo", "workflow", "id"), _extra_text(_TAB)
    return f"{workflow}{tab and f'@{tab}'}/{node_id}"


def take_tab(request: Any) -> None:
    """Kiln's script names the editor's tab within a prompt's workflow, where saved pictures must not find it."""
    workflow = _within(request, "extra_data", "extra_pnginfo", "workflow")
    if isinstance(workflow, dict) and _TAB in workflow:
        request["extra_data"][_TAB] = workflow.pop(_TAB)


def asks_for_node(request: Any, class_type: str) -> bool:
    """`request` is what was posted, and may be anything."""
    nodes = _within(request, "prompt")
    return isinstance(nodes, dict) and any(_within(node, "class_type") == class_type for node in nodes.values())


def title_of(model: str, node_id: str | None) -> str:
    """For the panel. `node_id` is that of the model's Kiln node, if it has one."""
    start = node_id or getattr(running_node(), "node_id", "")
    tab = _extra_text(_TAB).rpartition("/")[2].removesuffix(".json")
    place = node_id and f"node {node_id}{tab and f' of {tab}'}"
    return ", ".join(filter(None, [model, _file_behind(start), place]))


def _file_behind(node_id: str) -> str:
    """The name of the file from which the running prompt loads the model that this node takes."""
    nodes, inputs = running_prompt(), {}
    for _ in nodes:
        inputs = nodes.get(node_id, {}).get("inputs", {})
        if (link := next((inputs[name] for name in _WIRES if isinstance(inputs.get(name), list)), None)) is None:
            break
        node_id = str(link[0])
    files = (value for name, value in inputs.items() if isinstance(value, str) and name.endswith(("name", "model")))
    return PureWindowsPath(next(files, "")).name


def _within(value: Any, *names: str) -> Any:
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _extra_text(*names: str) -> str:
    return found if isinstance(found := _within(_running_item()[3], *names), str) else ""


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
