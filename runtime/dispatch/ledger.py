"""Where the time of the latest prompt went: each model that ran, with Kiln or without."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .. import host

_NO_NODE = "Kiln is not on its wire"
_OUT_OF_REACH = "Kiln does not compile this model, or this use of it"


@dataclass
class Account:
    """One network's, over all its runs. Those that a node used together without Kiln share one."""

    title: str
    seconds: float = 0.0
    compiled_s: float = 0.0
    """Each run's seconds, weighed by the share of its work that ran compiled."""
    eager_s: float | None = 0.0
    """What it would have taken without Kiln. None if some compiled run has no baseline to tell."""
    reason: Callable[[], str] = str
    """Why nothing of it ran compiled. That changes as builds end."""


class _Use(NamedTuple):
    title: str
    is_attached: bool
    since: float


def title_of(subject: str, network: object) -> str:
    return f"{subject} {type(network).__name__}".strip()


class Ledger:
    """Networks are known by their ids, so that it holds on to none."""

    def __init__(self) -> None:
        self._prompt_id: str | None = None
        self._accounts: dict[tuple[str, int], Account] = {}
        """By title and id, which is negated for uses without Kiln."""
        self._used: dict[int, _Use] = {}
        self._ran: dict[int, float] = {}
        """These two are of the running node."""

    def accounts(self) -> list[Account]:
        """The running prompt's, the longest first."""
        return sorted(self._current().values(), key=lambda account: -account.seconds)

    def add_run(
        self, network_id: int, title: str, seconds: float, share: float, gain: float | None, why: Callable[[], str]
    ) -> None:
        account = self._current().setdefault((title, network_id), Account(title))
        if self._used:
            self._ran[network_id] = self._ran.get(network_id, 0) + seconds
        account.seconds += seconds
        account.compiled_s += seconds * share
        account.reason = why
        gain = gain if share else 1.0
        account.eager_s = None if gain is None or account.eager_s is None else account.eager_s + seconds * gain

    def note_use(self, network: object, subject: str, *, is_attached: bool) -> None:
        """The running node is about to run this network. Unless a run of it follows, Kiln has left it alone."""
        earlier = self._used.get(id(network))
        if host.node_has_wires() and (earlier is None or subject):
            since = earlier.since if earlier else time.perf_counter()
            self._used[id(network)] = _Use(title_of(subject, network), is_attached, since)

    def end_node(self) -> None:
        alone = {key: use for key, use in self._used.items() if key not in self._ran}
        if uses := list(alone.values()):
            title = " and ".join(dict.fromkeys(use.title for use in uses))
            account = self._current().setdefault((title, -min(alone)), Account(title))
            seconds = time.perf_counter() - min(use.since for use in uses) - sum(self._ran.values())
            account.seconds += max(0, seconds)
            account.eager_s = None if account.eager_s is None else account.eager_s + max(0, seconds)
            reason = _OUT_OF_REACH if all(use.is_attached for use in uses) else _NO_NODE
            account.reason = lambda: reason
        self._used, self._ran = {}, {}

    def _current(self) -> dict[tuple[str, int], Account]:
        if (prompt_id := host.prompt_id()) != self._prompt_id:
            self._prompt_id, self._accounts = prompt_id, {}
        return self._accounts
