"""Counts the FLOPs of the calls that Kiln has built for another machine. Here they run in eager."""

import functools
from collections import Counter
from typing import Any

from aiohttp import web
from server import PromptServer

from .kiln_modules import kiln_module

_flops: Counter[str] = Counter()


def install_built_share_route() -> None:
    PromptServer.instance.routes.post("/harness/take_built_flops")(_take)


async def _take(_: web.Request) -> web.Response:
    """Gives the counts since the last request. Only prompts with a report node are counted."""
    _start_counting()
    answer = web.json_response({name: _flops[name] for name in ("built", "total")})
    _flops.clear()
    return answer


@functools.cache
def _start_counting() -> None:
    region = kiln_module("runtime.dispatch.region").Region
    share = kiln_module("runtime.dispatch.flop_share").FlopShare
    weighed, add = region._weighed, share.add

    def count_call(self: Any, tally: Any, run: Any) -> Any:
        counter = self._dispatch.step.flops
        before = counter.total if counter else 0
        result = weighed(self, tally, run)
        if counter and getattr(tally.plan, "reason", "").startswith("it is built for"):
            _flops["built"] += counter.total - before
        return result

    def count_step(self: Any, step: Any, workload: Any) -> None:
        _flops["total"] += step.flops.total if step.flops else 0
        add(self, step, workload)

    region._weighed, share.add = count_call, count_step
