"""What each model's node and card say: the result of its last run, and how its builds stand."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..failure import Failure
from .progress import time_left
from .request import JobRequest, Priority, State

_KEPT_CARDS = 64
_KEPT_REPORTS = 8

log = logging.getLogger("kiln")


@dataclass
class _Card:
    title: str = ""
    result: Callable[[], str] = str
    """Of its last run. The reasons in it change as builds end."""
    builds: list[JobRequest] = field(default_factory=list)
    """Since its queue was last empty at the start of a run."""
    others: set[JobRequest] = field(default_factory=set)
    """The open trials and timings, and the builds that it does not need."""
    detail: str = ""
    failure: Failure | None = None
    is_stopped: bool = False
    """The user has cancelled all its builds, and this run asks for no more."""
    shown: str = ""

    def open_requests(self) -> list[JobRequest]:
        return [each for each in (*self.builds, *self.others) if not each.has_ended]

    def text(self, all_open: set[JobRequest]) -> str:
        """`all_open` are the builds that any model still needs. They share one worker."""
        is_open, result = any(each.priority is not Priority.SPARE for each in self.open_requests()), self.result()
        failure = self.failure.explain() if self.failure and self.failure.cause not in result else ""
        earlier = result and f"Last run: {result}"
        lines = [self._progress(all_open), self.detail, earlier] if is_open else [result, self._ending()]
        return "\n".join(filter(None, [*lines, failure and f"A build failed: {failure}"]))

    def _progress(self, all_open: set[JobRequest]) -> str:
        wanted = [each for each in self.builds if each.state is not State.CANCELLED]
        ended, total = [each for each in wanted if each.has_ended], len(wanted)
        if len(ended) == total:
            return "Checking what was built"
        if any(each.is_waited for each in self.builds):
            # A sampler that waits meets its blocks one by one, so their number is not known.
            return f"Compiling, {sum(each.state is State.DONE for each in ended)} done so far"
        seconds = [each.spent_s for each in ended if each.state is State.DONE and each.spent_s]
        left = f", {time_left(sum(seconds) / len(seconds) * len(all_open))} left" if seconds else ""
        others = f", and {count} for other models" if (count := len(all_open.difference(wanted))) else ""
        return f"Compiling, {len(ended) + 1} of {total}{others}{left}"

    def _ending(self) -> str:
        built, cancelled = (
            [each for each in self.builds if each.state is state] for state in (State.DONE, State.CANCELLED)
        )
        if cancelled:
            return f"Built {len(built)} of {len(self.builds)}; {len(cancelled)} cancelled. The next run asks again."
        if any(not each.is_waited for each in built):
            return f"Built {len(built)} of {len(self.builds)}. The next run uses them."
        return ""


class Board:
    """A card's address is that of its node. Any thread may call."""

    def __init__(self, show: Callable[[str | None, str], None]) -> None:
        self._show = show
        self._cards: dict[str | None, _Card] = {}
        self._reports: dict[str, tuple[Callable[[], str], str]] = {}
        """By the address of a report node, what gives its text, and the text that it shows."""
        self._lock = threading.RLock()

    def begin_run(self, address: str | None, title: str) -> None:
        with self._lock:
            card = self._cards[address] = self._cards.pop(address, _Card())
            card.title, card.is_stopped = title, False
            if all(each.has_ended for each in card.builds):
                card.builds, card.failure = [], None
            if len(self._cards) > _KEPT_CARDS and not next(iter(self._cards.values())).open_requests():
                del self._cards[next(iter(self._cards))]

    def end_run(self, address: str | None, result: Callable[[], str]) -> None:
        with self._lock:
            card = self._card(address)
            card.result = result
            if not all(each.has_ended for each in card.builds):
                # The sampler has had its drafts, and the count starts with the builds that follow them.
                card.builds = [each for each in card.builds if not (each.is_waited and each.has_ended)]
            self._refresh(address)

    def follow(self, address: str, report: Callable[[], str]) -> str:
        """Shows a report on its node, now and whenever the end of a request changes it. Gives its present text."""
        with self._lock:
            self._reports.pop(address, None)
            self._reports[address] = report, (text := report())
            if len(self._reports) > _KEPT_REPORTS:
                del self._reports[next(iter(self._reports))]
            self._send(address, text)
        return text

    def add(self, request: JobRequest, address: str | None) -> None:
        """Several models may need one build."""
        with self._lock:
            card = self._card(address)
            if not request.compiles or request.priority is Priority.SPARE:
                card.others.add(request)
            elif request not in card.builds:
                card.builds.append(request)
            self._refresh_all()

    def note(self, request: JobRequest, detail: str = "") -> None:
        """Call it whenever a request has moved on."""
        with self._lock:
            for address, card in self._cards.items():
                if request in card.others or request in card.builds:
                    if request.has_ended:
                        card.others.discard(request)
                    if request.state is State.FAILED and request.sequel:
                        # Its fallback takes its place in the count.
                        card.builds = list(
                            dict.fromkeys(request.sequel if each is request else each for each in card.builds)
                        )
                    elif request.priority is not Priority.SPARE:
                        is_behind = request.state is not State.RUNNING and any(
                            each.state is State.RUNNING for each in card.open_requests()
                        )
                        card.detail = card.detail if is_behind else detail
                        card.failure = request.failure if request.has_ended and request.failure else card.failure
                    self._refresh(address)
            if request.has_ended:
                self._refresh_all()
                for address, (report, shown) in self._reports.items():
                    if (text := report()) != shown:
                        self._reports[address] = report, text
                        self._send(address, text)

    def stop(self, address: str) -> list[JobRequest] | None:
        """The requests to cancel, or None if there is no such card."""
        with self._lock:
            if (card := self._cards.get(address)) is None:
                return None
            card.is_stopped = True
            return card.open_requests()

    def is_stopped(self, address: str | None) -> bool:
        return address in self._cards and self._cards[address].is_stopped

    def cards(self) -> list[dict[str, Any]]:
        """The latest first."""
        with self._lock:
            builds = self._open_builds()
            return [
                {"id": address, "title": card.title, "text": card.text(builds), "open_jobs": len(card.open_requests())}
                for address, card in reversed(self._cards.items())
                if address is not None
            ]

    def _card(self, address: str | None) -> _Card:
        return self._cards.setdefault(address, _Card())

    def _open_builds(self) -> set[JobRequest]:
        return {each for card in self._cards.values() for each in card.builds if not each.has_ended}

    def _refresh_all(self) -> None:
        for address in self._cards:
            self._refresh(address)

    def _refresh(self, address: str | None) -> None:
        card = self._cards[address]
        if (text := card.text(self._open_builds())) != card.shown:
            card.shown = text
            self._send(address, text)

    def _send(self, address: str | None, text: str) -> None:
        """A text that cannot be sent must not leave a request between two states."""
        try:
            self._show(address, text)
        except Exception:
            log.exception("Kiln: a node's status could not be shown.")
