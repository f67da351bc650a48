"""Keeps Kiln's worker alive between prompts. With many small models in `wait` mode, its starts take half the time."""

import contextlib

from aiohttp import web
from server import PromptServer

from .kiln_modules import kiln_module

_holds = contextlib.ExitStack()


def install_warm_worker_route() -> None:
    PromptServer.instance.routes.post("/harness/keep_worker")(_keep_worker)
    PromptServer.instance.routes.post("/harness/release_worker")(_release_worker)


async def _release_worker(_: web.Request) -> web.Response:
    """Background builds wait while the worker is kept."""
    _holds.close()
    return web.json_response({})


async def _keep_worker(_: web.Request) -> web.Response:
    _holds.enter_context(kiln_module("runtime.engine").engine().queue.holding_worker())
    return web.json_response({})
