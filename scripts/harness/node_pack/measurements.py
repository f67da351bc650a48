"""Step times and peak memory, measured inside the server without touching the model."""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import latent_preview
import torch
from aiohttp import web
from comfy_execution.utils import get_executing_context
from server import PromptServer

# Prompt id, then sampler node id.
_step_seconds: defaultdict[str, dict[str, list[float]]] = defaultdict(dict)
_prepare_callback = latent_preview.prepare_callback


def install_measurements() -> None:
    # Every sampler node asks this function for the callback that it calls after each step.
    latent_preview.prepare_callback = _prepare_timed_callback
    PromptServer.instance.routes.get("/harness/steps/{prompt_id}")(_get_steps)
    PromptServer.instance.routes.get("/harness/memory")(_get_memory)


def _prepare_timed_callback(*arguments: Any, **keywords: Any) -> Callable[..., None]:
    callback = _prepare_callback(*arguments, **keywords)
    context = get_executing_context()
    seconds = _step_seconds[context.prompt_id].setdefault(context.node_id, [])
    started = _now()

    def timed_callback(*step: Any) -> None:
        nonlocal started
        seconds.append(_now() - started)
        callback(*step)
        started = _now()

    return timed_callback


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":
        # getrusage would also count what the parent held when it started this process.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


async def _get_steps(request: web.Request) -> web.Response:
    return web.json_response(_step_seconds.get(request.match_info["prompt_id"], {}))


async def _get_memory(request: web.Request) -> web.Response:
    device_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return web.json_response({"host": _peak_resident_bytes(), "device": device_bytes})
