"""What a cache holds, kept in memory, so that asking often does not walk the folder."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from .entry import Manifest
from .key import Key

_COARSEST_FILE_TIME_S = 2.0


@dataclass(frozen=True)
class Catalogued:
    key: Key
    published_ns: int
    size_bytes: int


class Catalogue:
    """An entry never changes under its name, so its manifest is read once."""

    def __init__(
        self, folder: Path, list_entries: Callable[[], list[str]], read: Callable[[list[Path]], list[Manifest]]
    ) -> None:
        self._folder, self._list_entries, self._read = folder, list_entries, read
        self._known: dict[str, Catalogued] = {}
        self._stamp: object = None
        self._stamp_seen_at = 0.0
        self._settled: tuple[object, list[Catalogued]] | None = None

    def learn(self, manifests: Iterable[Manifest]) -> None:
        """From a walk that was made for another purpose."""
        new = {
            manifest.entry.id: Catalogued(manifest.entry.key, manifest.published_ns, manifest.size_bytes())
            for manifest in manifests
            if manifest.entry.id not in self._known
        }
        self._known = {**self._known, **new}

    def current(self) -> list[Catalogued]:
        """Lists the folder, and reads only manifests that it has not seen. The latest published comes first."""
        names = self._list_entries()
        self.learn(self._read([self._folder / name for name in names if name not in self._known]))
        known = self._known
        self._known = known = {name: known[name] for name in names if name in known}
        return sorted(known.values(), key=lambda each: -each.published_ns)

    def recent(self) -> list[Catalogued]:
        """As `current`, but for one look at the folder's own time while nothing comes or goes."""
        try:
            status = os.stat(self._folder)
        except OSError:
            return []
        stamp, now, settled = (status.st_ino, status.st_mtime_ns), time.monotonic(), self._settled
        if settled is not None and settled[0] == stamp:
            return settled[1]
        if stamp != self._stamp:
            self._stamp_seen_at, self._stamp = now, stamp
        # Until the file system's clock has ticked, a further change may leave the folder's time as it is.
        has_ticked = now - self._stamp_seen_at > _COARSEST_FILE_TIME_S
        found = self.current()
        if has_ticked:
            self._settled = stamp, found
        return found
