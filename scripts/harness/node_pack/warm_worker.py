"""Keeps Kiln's worker alive between prompts. With many small models in `wait` mode, its starts take half the time."""

import contextlib
import importlib
import sys

from aiohttp import web
from server import PromptServer

_holds = contextlib.ExitStack()


def install_warm_worker_route() -> None:
    PromptServer.instance.routes.post("/harness/keep_worker")(_keep_worker)
    PromptServer.instance.routes.post("/harness/release_worker")(_release_worker)


async def _release_worker(_: web.Request) -> web.Response:
    """Background builds wait while the worker is kept."""
    _holds.close()
    return web.json_response({})


async def _keep_worker(_: web.Request) -> web.Response:
    # ComfyUI names a pack's module after its path.
    pack = next(name for name in list(sys.modules) if name.endswith("comfyui-kiln"))
    _holds.enter_context(importlib.import_module(f"{pack}.runtime.engine").engine().queue.holding_worker())
    return web.json_response({})
