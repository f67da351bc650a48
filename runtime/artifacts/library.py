"""The artifacts that this server holds open, in front of the cache."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from ...store import Entry, Key, StoreError, has_room
from ...watchdog import reports_full_disk
from .artifact import Artifact
from .cache import Cache
from .history import History

_MOST_HELD = 256
_UNUSED_S = 3600


class Library:
    def __init__(self, cache: Cache, temp: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._cache, self._temp, self._clock = cache, temp, clock
        self._held: dict[str, tuple[Artifact, float]] = {}
        """By entry id, with the time at which a run last asked for it. The latest comes last."""
        self._built_here: set[str] = set()
        self._loaded: set[str] = set()
        self.compiles = 0
        self.misses: set[str] = set()
        """What `cache-only` would have had to build."""

    @property
    def cache_hits(self) -> int:
        return len(self._loaded - self._built_here)

    def keys(self) -> list[Key]:
        return self._cache.all_keys()

    def entries(self, key: Key) -> Iterator[Entry]:
        """Loaded code needs no second look at its checksums, which would cost every run a read of every artifact."""
        held = [artifact for artifact, _ in self._held.values() if artifact.entry.key == key]
        yield from (artifact.entry for artifact in held if artifact.is_fresh)
        for artifact in held:
            artifact.looked_up_at = time.monotonic()
        yield from self._cache.lookup(key)

    def artifact(self, entry: Entry, history: History) -> Artifact:
        artifact = self._held.pop(entry.id)[0] if entry.id in self._held else Artifact(entry, history)
        self._held[entry.id] = artifact, self._clock()
        return artifact

    def load(self, artifact: Artifact, device: torch.device) -> None:
        """Raises StoreError if there is no room for its private copy, and whatever the backend raises."""
        if artifact.program is not None:
            return
        try:
            artifact.load(device, self._temp, self._cache.own.copy_out)
        except OSError as error:
            if not has_room(self._temp) or reports_full_disk(str(error)):
                raise StoreError(f"the disk that holds {self._temp} is full", disk_full=True) from error
            raise
        self._loaded.add(artifact.entry.id)

    def note_built(self, entry: Entry) -> None:
        self._built_here.add(entry.id)
        self.compiles += "handle" in entry.meta

    def was_built_here(self, entry: Entry) -> bool:
        return entry.id in self._built_here

    def drop_unused(self) -> None:
        """Let go of those that left the cache, that no run has wanted for an hour, and of the oldest past a limit."""
        for age, (artifact, used_at) in enumerate(reversed(list(self._held.values()))):
            if age >= _MOST_HELD or self._clock() - used_at > _UNUSED_S or not artifact.entry.seems_present():
                artifact.drop_files()
                del self._held[artifact.entry.id]

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1][0].drop_files()
