"""Decides which order runs when. One worker runs at a time, on a thread that lives only while there is work."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch

from ...store import Key
from .. import host
from ..artifacts.cache import GB
from ..failure import Failure
from .jobs import BuildRequest
from .progress import waiting_text
from .runner import JobRunner

if TYPE_CHECKING:
    from ..engine import Engine

_POLL_S = 0.05
_CANCEL_GRACE_S = 1.0
_WARM_WHILE_WAITING_S = 10.0

log = logging.getLogger("kiln")


class BuildQueue:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._attempts = JobRunner(engine)
        self._lock = threading.Lock()
        self._orders: dict[str, BuildRequest] = {}
        self._running: BuildRequest | None = None
        self._thread: threading.Thread | None = None
        self._holds = 0
        self._claimed_elsewhere: set[BuildRequest] = set()
        self._unload_asked_for: BuildRequest | None = None

    def submit(self, order: BuildRequest) -> BuildRequest:
        """Returns the order that stands for this one: itself, or an equal one that was placed before."""
        with self._lock:
            placed = self._orders.setdefault(order.name, order)
            if placed is order:
                self._engine.jobs.add(order.job)
            placed.is_spare &= order.is_spare
            placed.wants_timing |= order.wants_timing
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="kiln-builds", daemon=True)
                self._thread.start()
        return placed

    def ordered_keys(self) -> list[Key]:
        with self._lock:
            return [rung.key for order in self._orders.values() for rung in order.rungs[:1]]

    def wait(self, order: BuildRequest) -> None:
        """Pause the sampler for this order. ComfyUI's Cancel cancels it."""
        if order.uses_device_memory:
            host.empty_device_cache()
        order.waited = True
        try:
            while not order.ended.wait(_POLL_S):
                host.check_interrupt()
        except BaseException:
            order.cancelled = True
            order.ended.wait(_CANCEL_GRACE_S)
            raise

    @contextlib.contextmanager
    def holding_worker(self) -> Iterator[None]:
        """Keep the worker warm, as more orders are about to come."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    def cancel(self, job_id: str) -> bool:
        """Whether such a job was queued or running."""
        with self._lock:
            orders = [order for order in self._orders.values() if order.job.id == job_id]
        for order in orders:
            order.cancelled = True
        return bool(orders)

    def before_sampling(self, *, may_unload: bool) -> None:
        """Clear the device for the sampler, after giving overdue orders the turn that an idle queue never did."""
        with self._lock:
            overdue = [order for order in self._orders.values() if _needs_idle(order) and self._is_overdue(order)]
        # Timings are short. Builds take one turn each, so that no prompt waits for all of them.
        turn = [order for order in overdue if not order.rungs] + [order for order in overdue if order.rungs][:1]
        with self.holding_worker():
            for order in turn:
                log.info("Kiln: %s takes its turn on the device before this sampler run.", order.job.region)
                if order.uses_device_memory and may_unload:
                    host.make_room(torch.device(order.request["device"]), _device_bytes(order))
                self.wait(order)
        while (running := self._running) and running.uses_device_memory and not running.waited:
            time.sleep(_POLL_S)

    def _is_overdue(self, order: BuildRequest) -> bool:
        return time.monotonic() - order.queued_at >= self._engine.settings.turn_after_s

    def _work(self) -> None:
        last_busy = time.monotonic()
        while True:
            with self._lock:
                orders = sorted(self._orders.values(), key=lambda order: (not order.waited, order.is_spare))
            if any(self._advance(order) for order in orders):
                last_busy = time.monotonic()
                continue
            # A worker that has touched the GPU holds memory there.
            stay_warm = orders and not any(order.uses_device_memory for order in orders)
            if not (self._holds or (stay_warm and time.monotonic() - last_busy < _WARM_WHILE_WAITING_S)):
                self._attempts.stop_worker()
                with self._lock:
                    if not self._orders:
                        self._thread = None
                        return
            time.sleep(_POLL_S)

    def _advance(self, order: BuildRequest) -> bool:
        """Run the order's next job if it may run now."""
        try:
            if not order.cancelled and not self._run_job(order):
                return False
        except Exception as error:
            log.exception("Kiln: a build went wrong in the server.")
            cause = f"{type(error).__name__}: {error}"
            order.failure = Failure("unavailable", order.backend, order.job.region, order.job.stage, cause)
            self._engine.outages.note_failure(order.failure, order.circumstances)
            order.job.fail(order.failure)
            order.rungs, order.to_time = [], None
        finally:
            self._running = None
        if order.cancelled or not (order.rungs or order.to_time):
            self._end(order)
        return True

    def _run_job(self, order: BuildRequest) -> bool:
        # Set before the check for an idle server, so that a sampler that starts just now sees it.
        self._running = order
        if reason := self._reason_to_wait(order):
            self._note_waiting(order, reason)
            return False
        interrupted = partial(self._must_give_way, order)
        if not order.rungs:
            prompt = host.prompt_id()
            self._attempts.time(
                order, interrupted, lambda: order.waited or (host.is_idle() and host.prompt_id() == prompt)
            )
            return True
        claim = self._engine.cache.own.claim(order.rungs[0].key)
        if claim is None:
            self._claimed_elsewhere.add(order)
            self._note_waiting(order, "another server is building it")
            return False
        self._claimed_elsewhere.discard(order)
        with claim:
            self._attempts.build(order, interrupted)
        return True

    def _reason_to_wait(self, order: BuildRequest) -> str | None:
        if order.waited:
            return None
        if self._holds:
            return "a sampler is waiting for other builds"
        if not host.is_idle():
            if not order.rungs:
                return "timings are taken between prompts"
            if order.uses_device_memory:
                return "the sampler has the GPU"
            if order.is_spare and not self._is_overdue(order):
                return "another backend serves it, so this one is tried between prompts"
        if order.uses_device_memory and host.free_device_bytes(torch.device(order.request["device"])) < _device_bytes(
            order
        ):
            if self._is_overdue(order) and self._unload_asked_for is not order:
                self._unload_asked_for = order
                log.info("Kiln: unloading models to make room for a build of %s.", order.job.region)
                host.ask_to_unload_models()
            return "too little VRAM is free"
        return None

    def _must_give_way(self, order: BuildRequest) -> bool:
        if order.cancelled:
            return True
        if order.waited:
            return False
        with self._lock:
            someone_waits = any(
                other.waited and other not in self._claimed_elsewhere for other in self._orders.values()
            )
        return someone_waits or (order.uses_device_memory and not host.is_idle())

    def _note_waiting(self, order: BuildRequest, reason: str) -> None:
        if order.job.waiting != reason:
            order.job.waiting = reason
            host.show_on_node(order.node_id, waiting_text(order))

    def _end(self, order: BuildRequest) -> None:
        with self._lock:
            del self._orders[order.name]
            is_last = not any(other.node_id == order.node_id for other in self._orders.values())
        self._claimed_elsewhere.discard(order)
        if order.cancelled or (is_last and not self._holds):
            self._attempts.stop_worker()
        if order.job.state in ("queued", "running"):
            order.job.state, order.job.waiting = "cancelled", ""
        if order.failure is not None:
            host.show_on_node(order.node_id, f"A build failed\n{order.failure.explain()}")
        elif is_last and not order.waited:
            host.show_on_node(order.node_id, "Cancelled" if order.cancelled else "Built\nThe next run uses it.")
        order.ended.set()


def _needs_idle(order: BuildRequest) -> bool:
    return order.uses_device_memory or not order.rungs


def _device_bytes(order: BuildRequest) -> int:
    """A guess: the worker's context, the weights and a few times the activations."""

    def size(layouts: list[tuple[list[int], str]]) -> int:
        return sum(math.prod(shape) * int(getattr(torch, dtype).itemsize) for shape, dtype in layouts)

    return GB + 2 * size(order.request["weights"]) + 24 * size(order.request["inputs"])
