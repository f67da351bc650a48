"""The store, with a private one behind it when it is read-only."""

import atexit
import contextlib
import logging
import math
import time
from functools import partial
from pathlib import Path
from typing import Any

from ...store import Entry, Key, Scratch, Store
from ..settings import Settings

GB = 1 << 30
_BETWEEN_WARNINGS_S = 60

log = logging.getLogger("kiln")


class Cache:
    def __init__(self, settings: Settings, home: Path, temp: Path) -> None:
        settings.cache_dir = settings.cache_dir or home
        self._warned_at = -math.inf
        size, evicts = int(settings.cache_gb * GB), not settings.cache_doubt
        open_store = partial(Store, max_bytes=size, evicts=evicts, on_damage=self._warn_of_damage)
        if not evicts:
            settings.problems.append("Nothing is evicted from the cache until the settings are mended.")
        self._stores = [open_store(settings.cache_dir)]
        self._scratch: Scratch | None = None
        if not self.own.writable():
            spare = open_store(home)
            if not spare.writable():
                with contextlib.suppress(OSError):  # All three may lie on one full disk.
                    scratch = self._scratch = Scratch(temp)
                    atexit.register(scratch.remove)
                    spare = open_store(scratch.path)
            problem = f"The cache {settings.cache_dir} cannot be written. What it holds is used"
            if spare.writable():
                self._stores.insert(0, spare)
                problem += f", and new work goes to {spare.root}"
            settings.problems.append(f"{problem}.")

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.remove()

    @property
    def own(self) -> Store:
        """The store that takes writes."""
        return self._stores[0]

    def lookup(self, key: Key) -> list[Entry]:
        return [entry for store in self._stores for entry in store.lookup(key)]

    def all_keys(self) -> list[Key]:
        return list(dict.fromkeys(key for store in self._stores for key in Store.keys(store)))

    def read_note(self, kind: str, name: str) -> dict[str, Any] | None:
        """This machine's note, or else the one for all machines."""
        notes = (store.read_note(kind, name, local=local) for local in (True, False) for store in self._stores)
        return next(filter(None, notes), None)

    def _warn_of_damage(self, what: str) -> None:
        """What harms one entry has mostly harmed many."""
        if time.monotonic() - self._warned_at > _BETWEEN_WARNINGS_S:
            self._warned_at = time.monotonic()
            log.warning("Kiln: the cache is damaged: %s. What is damaged will be built again.", what)
