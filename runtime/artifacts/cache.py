"""The store, with a private one behind it when it is read-only."""

import atexit
from pathlib import Path
from typing import Any

from ...store import Entry, Key, Scratch, Store
from ..settings import Settings

GB = 1 << 30


class Cache:
    def __init__(self, settings: Settings, home: Path, temp: Path) -> None:
        settings.cache_dir = settings.cache_dir or home
        size = int(settings.cache_gb * GB)
        self._stores = [Store(settings.cache_dir, size)]
        self._scratch: Scratch | None = None
        if not self.own.writable():
            spare = Store(home, size)
            if not spare.writable():
                scratch = self._scratch = Scratch(temp)
                atexit.register(scratch.remove)
                spare = Store(scratch.path, size)
            self._stores.insert(0, spare)
            settings.problems.append(
                f"The cache {settings.cache_dir} cannot be written. What it holds is used, "
                f"and new work goes to {spare.root}."
            )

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
