"""Kiln's HTTP routes. Those that change anything are POST, and take nothing but an id."""

import asyncio
import logging
from typing import TYPE_CHECKING

from aiohttp import web
from server import PromptServer

if TYPE_CHECKING:
    from ..runtime.engine import Engine


def add_routes() -> None:
    server = PromptServer.instance
    server.routes.get("/kiln/status")(_status)
    server.routes.post("/kiln/jobs/{id}/cancel")(_cancel)
    server.routes.post("/kiln/retry")(_retry)
    server.app.on_startup.append(_start_engine)


def _load_engine() -> "Engine":
    from ..runtime.engine import engine

    return engine()


async def _engine() -> "Engine":
    """Off the event loop: the first call reads the cache, which may be on a slow share."""
    return await asyncio.to_thread(_load_engine)


async def _start_engine(_: web.Application) -> None:
    """Report bad settings and a past crash, and sweep scratch files, without holding up the start."""

    def start() -> None:
        try:
            _load_engine()
        except Exception:
            logging.getLogger("kiln").exception("Kiln could not start.")

    asyncio.get_running_loop().run_in_executor(None, start)


async def _status(_: web.Request) -> web.Response:
    return web.json_response((await _engine()).status())


async def _cancel(request: web.Request) -> web.Response:
    if (await _engine()).queue.cancel(request.match_info["id"]):
        return web.json_response({"cancelled": True})
    return web.json_response({"error": "No job with this id is queued or running."}, status=404)


async def _retry(_: web.Request) -> web.Response:
    return web.json_response({"forgotten": await asyncio.to_thread((await _engine()).retry)})
