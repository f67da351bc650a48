"""Kiln's HTTP routes. Those that change anything are POST, and take nothing but an id or a choice.

Whatever reads the cache runs off the event loop, as the cache may be on a slow share.
"""

import asyncio
import logging
from dataclasses import asdict
from http import HTTPStatus
from typing import TYPE_CHECKING

import comfy.model_management
from aiohttp import web
from server import PromptServer

if TYPE_CHECKING:
    from ..runtime.engine import Engine

_BUSY = "Wait until no prompt is queued and no job is open."


def add_routes() -> None:
    server = PromptServer.instance
    server.routes.get("/kiln/status")(_status)
    server.routes.get("/kiln/metrics")(_metrics)
    server.routes.post("/kiln/jobs/{id}/cancel")(_cancel)
    server.routes.get("/kiln/jobs/{id}/reproducer")(_reproducer)
    server.routes.get("/kiln/models")(_models)
    server.routes.post("/kiln/models/cancel")(_cancel_all)
    server.routes.get("/kiln/diagnostics")(_diagnostics)
    server.routes.get("/kiln/texts")(_texts)
    server.routes.post("/kiln/apply/{value:nodes|everywhere}")(_apply)
    server.routes.post("/kiln/retry")(_retry)
    server.routes.get("/kiln/cache")(_cache)
    server.routes.post("/kiln/cache/clear")(_clear_cache)
    server.routes.get("/kiln/doctor")(_findings)
    server.routes.post("/kiln/doctor")(_start_doctor)
    server.app.on_startup.append(_start_engine)
    server.add_on_prompt_handler(_before_prompt)


def _before_prompt(prompt: object) -> object:
    """The engine starts in the background, and a first prompt must not overtake it. Its nodes stay as they are."""
    from ..runtime import host

    host.take_tab(prompt)
    if host.not_understood() is None:
        from ..runtime.attach.everywhere import prepare_for_prompt

        prepare_for_prompt(has_report=host.asks_for_node(prompt, "KilnReport"))
    return prompt


def _load_engine() -> "Engine":
    from ..runtime.engine import engine

    return engine()


async def _engine() -> "Engine":
    """Call it before importing from the runtime, so that the slow first import is off the event loop too."""
    return await asyncio.to_thread(_load_engine)


async def _start_engine(_: web.Application) -> None:
    """Report bad settings and a past crash, and sweep scratch files, without holding up the start."""

    def start() -> None:
        try:
            _load_engine()
        except Exception:
            logging.getLogger("kiln").exception("Kiln could not start.")

    asyncio.get_running_loop().run_in_executor(None, start)


def _refusal(status: HTTPStatus, reason: str) -> web.Response:
    return web.json_response({"error": reason}, status=status)


def _is_busy(engine: "Engine") -> bool:
    from ..runtime import host

    return not host.is_idle() or any(job.is_open for job in engine.jobs.all())


async def _status(_: web.Request) -> web.Response:
    engine = await _engine()
    from ..runtime.diagnostics.status import status

    await asyncio.to_thread(engine.retry.follow_command_line)
    return web.json_response(status(engine.library, engine.journal, engine.jobs, engine.settings))


async def _metrics(_: web.Request) -> web.Response:
    engine = await _engine()
    from ..runtime.diagnostics.metrics import CONTENT_TYPE, metrics_text

    text = await asyncio.to_thread(
        metrics_text, engine.library, engine.journal.calls, engine.jobs.all(), engine.cache.own
    )
    return web.Response(body=text.encode(), headers={"Content-Type": CONTENT_TYPE})


async def _cancel(request: web.Request) -> web.Response:
    if (await _engine()).queue.cancel(request.match_info["id"]):
        return web.json_response({"cancelled": True})
    return _refusal(HTTPStatus.NOT_FOUND, "No job with this id is queued or running.")


async def _models(_: web.Request) -> web.Response:
    engine = await _engine()
    from ..runtime.diagnostics.doctor import to_install
    from ..runtime.diagnostics.report import last_report

    lacks = await asyncio.to_thread(to_install, engine.settings, comfy.model_management.get_torch_device())
    report = last_report(list(engine.journal.runs))
    switch = {"apply": engine.settings.apply, "is_locked": engine.switch.is_locked}
    missing = list(map(asdict, lacks))
    balance = await asyncio.to_thread(engine.balance.seconds)
    models = engine.queue.board.cards()
    return web.json_response({"models": models, "report": report, "missing": missing, "balance": balance, **switch})


async def _diagnostics(_: web.Request) -> web.Response:
    engine = await _engine()
    from ..runtime.diagnostics.summary import summary

    return web.json_response({"text": await asyncio.to_thread(summary, engine)})


async def _cancel_all(request: web.Request) -> web.Response:
    if (count := (await _engine()).queue.cancel_all(request.query.get("id", ""))) is None:
        return _refusal(HTTPStatus.NOT_FOUND, "No model has this id.")
    return web.json_response({"cancelled": count})


async def _texts(_: web.Request) -> web.Response:
    await _engine()
    from ..runtime import host

    return web.json_response(list(host.node_texts().items()))


async def _apply(request: web.Request) -> web.Response:
    engine, value = await _engine(), request.match_info["value"]
    if engine.switch.is_locked:
        return _refusal(HTTPStatus.FORBIDDEN, f"The setting apply is fixed by {engine.settings.origins['apply']}.")
    try:
        await asyncio.to_thread(engine.set_switch, value)
    except OSError as error:
        return _refusal(HTTPStatus.INSUFFICIENT_STORAGE, f"The choice cannot be saved: {error}")
    return web.json_response({"apply": value})


async def _reproducer(request: web.Request) -> web.Response:
    engine = await _engine()
    from ..runtime.builds.reproducer_zip import find_reproducer, zipped

    folder = await asyncio.to_thread(
        find_reproducer, engine.jobs, engine.failures.reproducers, request.match_info["id"]
    )
    if folder is None:
        return _refusal(HTTPStatus.NOT_FOUND, "No job with this id has a reproducer, or it has been deleted.")
    headers = {"Content-Disposition": f'attachment; filename="{folder.name}.zip"'}
    return web.Response(body=await asyncio.to_thread(zipped, folder), content_type="application/zip", headers=headers)


async def _retry(_: web.Request) -> web.Response:
    return web.json_response({"forgotten": await asyncio.to_thread((await _engine()).retry.forget_all)})


async def _cache(_: web.Request) -> web.Response:
    engine = await _engine()
    from ..runtime.diagnostics.inventory import inventory

    return web.json_response(await asyncio.to_thread(inventory, engine.cache.own))


async def _clear_cache(_: web.Request) -> web.Response:
    engine = await _engine()
    if engine.settings.mode == "cache-only":
        return _refusal(HTTPStatus.FORBIDDEN, "The setting mode is cache-only, so nothing could be built again.")
    # An artifact that vanished between its lookup and its loading would be booked as a failure.
    if _is_busy(engine):
        return _refusal(HTTPStatus.CONFLICT, _BUSY)
    from ..backends.ops.fastest_attention import CHOOSER

    removed = await asyncio.to_thread(engine.cache.own.clear)
    CHOOSER.forget()
    return web.json_response({"removed": removed})


async def _findings(_: web.Request) -> web.Response:
    await _engine()
    from ..runtime.diagnostics.doctor_run import doctor_run

    return web.json_response(await asyncio.to_thread(doctor_run.status))


async def _start_doctor(_: web.Request) -> web.Response:
    engine = await _engine()
    from ..runtime.diagnostics.doctor_run import doctor_run

    if (mode := engine.settings.mode) != "on":
        return _refusal(HTTPStatus.FORBIDDEN, f"The setting mode is {mode}, so no compiler may start.")
    # Its worker would take memory from the sampler, and disturb the timings of auto.
    if _is_busy(engine):
        return _refusal(HTTPStatus.CONFLICT, _BUSY)
    device = comfy.model_management.get_torch_device()
    if not doctor_run.start(engine.settings, engine.temp, device, engine.builds.standing_still()):
        return _refusal(HTTPStatus.CONFLICT, "The doctor is running already.")
    return web.json_response({"started": True}, status=HTTPStatus.ACCEPTED)
