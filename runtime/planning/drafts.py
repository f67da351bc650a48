"""Shortens a sampler's wait: it gets a draft of each heavy block, and the real builds follow in the background."""

import math
from dataclasses import replace

from ... import backends
from ...contract.messages import Request
from ..artifacts.guards import Options
from ..builds.kinds import BuildRequest
from ..builds.request import State
from ..settings import Settings
from .backend_config import BackendConfig
from .call_planner import CallPlanner
from .candidate import Candidate
from .plan import Compiled, Eager, Plan, Wait

_LEAST_PRODUCTS = 3e9
"""In a lighter call, the time between the products counts, and only fusing shortens that."""
_TOY_IMAGE = (6, 10)


def draft_config(configs: list[BackendConfig], settings: Settings) -> BackendConfig | None:
    """Of the likeliest backend that can build, if it has drafts."""
    config = next((each for each in configs if each.recipes), None)
    if config is None or settings.mode != "on" or settings.target or settings.try_all:
        return None
    is_owners_choice = config.name in settings.recipe or config.name in settings.flags
    recipe = backends.draft(config.name, config.device)
    if recipe is None or is_owners_choice:
        return None
    return replace(config, recipes=[recipe], key_parts={**config.key_parts, "draft": "yes"}, shapes="dynamic")


def is_heavy(call: Request) -> bool:
    """By a rough count, as if each weight met each pixel or token of the largest input."""
    shape = max((shape for shape, _ in call["inputs"]), key=math.prod)
    width = shape[1] if len(shape) > 3 else math.prod(shape[-1:])
    weights = sum(math.prod(weight) for weight, _ in call["weights"])
    return math.prod(shape) // max(1, width) * weights >= _LEAST_PRODUCTS


def _with_toy_image(call: Request) -> Request:
    """A draft's code does not depend on sizes, and at the real ones its trial would take longer than its build."""
    images = [shape for shape, _ in call["inputs"] if len(shape) > 3]
    if len(images) != 1 or len(images[0]) != 4 or not any(len(shape) == 4 for shape, _ in call["weights"]):
        return call
    toy = [*images[0][:2], *map(min, images[0][2:], _TOY_IMAGE)]
    return {**call, "inputs": [(toy if len(shape) == 4 else shape, dtype) for shape, dtype in call["inputs"]]}


class Draft(Candidate):
    def build_request(self, options: Options, names: list[str], changed: str) -> BuildRequest:
        request = super().build_request(options, names, changed)
        first = request.attempts[0]
        request.attempts = [replace(first, task={**first.task, "request": _with_toy_image(request.call)})]
        request.is_optional = True
        return request


class DraftFirst:
    """Plans as the background mode does, but runs a draft where that would run eager for want of a build.

    Without a draft, the sampler waits for the build after all.
    """

    def __init__(self, background: CallPlanner, draft: CallPlanner, waiting: CallPlanner) -> None:
        self._background, self._draft, self._waiting = background, draft, waiting
        self._has_no_draft = False

    def plan(self) -> Plan:
        if not self._has_no_draft:
            meanwhile = self._background.plan()
            if not (isinstance(meanwhile, Eager) and meanwhile.awaited):
                return meanwhile
            drafted = self._draft.plan()
            if isinstance(drafted, Wait):
                drafted.request.twin = meanwhile.awaited
            if isinstance(drafted, (Wait, Compiled)):
                return drafted
            if drafted.awaited and drafted.awaited.state in (State.CANCELLING, State.CANCELLED):
                return drafted
            self._has_no_draft = True
        return self._waiting.plan()

    def build_ahead(self) -> None:
        self._background.build_ahead()
