"""What is remembered about builds and artifacts: failures, rejections, trials, timings, rehearsals and steps."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

from ... import __version__
from ...store import KERNEL_CHOICES, Entry, Key
from ..failure import Failure
from .cache import Cache

_FAILED, _REJECTED, _TIMED = "failed", "rejected", "timed"
_TO_ANNOUNCE, _TRIED, _REHEARSED = "announce", "tried", "rehearsed"
_STEPS, _TRUSTED, _BALANCE = "steps", "trusted", "balance"
_FAILURE_NOTES = ((_FAILED, True), (_FAILED, False), (_REJECTED, True))
"""Their kinds, and whether they are this machine's alone."""
_ANY_RECIPE = "*"
_MORE_MEMORY = 1.25
"""Free memory drifts. This much more than last time counts as a higher limit."""


@dataclass(frozen=True)
class Circumstances:
    """What a failed build might have gone better with."""

    timeout_s: float
    stall_s: float
    memory_bytes: int
    memory_is_automatic: bool
    toolchain: str
    version: str = __version__

    def may_mend(self, kind: str, then: "Circumstances") -> bool:
        if (self.toolchain, self.version) != (then.toolchain, then.version):
            return True
        if kind == "memory":
            return self.memory_bytes > then.memory_bytes * (_MORE_MEMORY if self.memory_is_automatic else 1)
        if kind == "stalled":
            return self.stall_s > then.stall_s
        return kind == "timeout" and self.timeout_s > then.timeout_s


_Record = TypeVar("_Record", Failure, Circumstances)


class History:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # A full disk takes no notes, and may be freed at any time. What it refused lasts until the restart.
        self._unwritten: dict[tuple[str, str], dict[str, Any]] = {}

    def failure(self, key: Key, recipe: str, now: Circumstances) -> Failure | None:
        """The failure that building this again would only repeat."""
        for name in (_ANY_RECIPE, recipe):
            if note := self._read(_FAILED, f"{key.digest} {name}"):
                failure = _restore(Failure, note["failure"])
                if not now.may_mend(failure.kind, _restore(Circumstances, note["circumstances"])):
                    return failure
        return None

    def note_failure(self, key: Key, recipe: str | None, failure: Failure, circumstances: Circumstances) -> None:
        """Without a `recipe`, it holds for all."""
        name = f"{key.digest} {recipe or _ANY_RECIPE}"
        note = {"failure": asdict(failure), "circumstances": asdict(circumstances)}
        if failure.kind in ("disk", "unavailable"):
            self._unwritten[_FAILED, name] = note
        else:
            # A compiler's refusal is the same wherever that compiler runs. Anything else may be this machine's fault.
            self._write(_FAILED, name, note, local=failure.kind != "compiler" or failure.is_untraced)

    def rejection(self, entry: Entry, surroundings: Collection[str] | None = None) -> Failure | None:
        """Given the present `surroundings`, a rejection does not count if it was made in others."""
        note = self._read(_REJECTED, entry.id)
        if not note or (surroundings is not None and not set(note.get("surroundings", ())) <= set(surroundings)):
            return None
        return _restore(Failure, note)

    def reject(self, entry_id: str, failure: Failure, surroundings: Collection[str] = ()) -> None:
        """This machine never runs the artifact again, or not while other code has changed torch in these ways."""
        self._write(_REJECTED, entry_id, {**asdict(failure), "surroundings": sorted(surroundings)}, local=True)

    def announce_at_next_start(self, entry_id: str, failure: Failure) -> None:
        self._write(_TO_ANNOUNCE, entry_id, asdict(failure), local=True)

    def take_announcements(self) -> list[Failure]:
        notes = self._cache.own.notes(_TO_ANNOUNCE, local=True)
        for name in notes:
            self._cache.own.delete_note(_TO_ANNOUNCE, name, local=True)
        return [_restore(Failure, note) for note in notes.values()]

    def awaits_trial(self, entry: Entry) -> bool:
        """Whether it was built without the card and has run in no worker yet. An imported timing is a run."""
        return "trial" in entry.meta and not (self._read(_TRIED, entry.id) or self._read(_TIMED, entry.id))

    def note_trial(self, entry: Entry) -> None:
        self._write(_TRIED, entry.id, {"passed": True}, local=True)

    def trust(self, entry: Entry) -> dict[str, Any] | None:
        return self._read(_TRUSTED, entry.id)

    def note_trust(self, entry: Entry, record: dict[str, Any]) -> None:
        self._write(_TRUSTED, entry.id, record, local=True)

    def is_rehearsed(self, entry: Entry, name: str) -> bool:
        return self._read(_REHEARSED, f"{entry.id} {name}") is not None

    def note_rehearsal(self, entry: Entry, name: str) -> None:
        self._write(_REHEARSED, f"{entry.id} {name}", {"passed": True}, local=True)

    def speedup(self, entry: Entry) -> float | None:
        note = self._read(_TIMED, entry.id)
        return float(note["speedup"]) if note else None

    def note_speedup(self, entry: Entry, speedup: float) -> None:
        self._write(_TIMED, entry.id, {"speedup": speedup}, local=True)

    def chosen_kernel(self, case: str) -> str | None:
        return (self._read(KERNEL_CHOICES, case) or {}).get("kernel")

    def note_chosen_kernel(self, case: str, kernel: str) -> None:
        """If the disk refuses it, only its chooser remembers it, so that clearing the cache leaves no copy here."""
        self._cache.own.write_note(KERNEL_CHOICES, case, {"kernel": kernel}, local=True)

    def steps(self, model: str) -> dict[str, Any] | None:
        return self._read(_STEPS, model)

    def note_steps(self, model: str, record: dict[str, Any]) -> None:
        self._write(_STEPS, model, record, local=True)

    def balance(self) -> dict[str, Any] | None:
        return self._read(_BALANCE, "")

    def note_balance(self, record: dict[str, Any]) -> None:
        self._write(_BALANCE, "", record, local=True)

    def failures(self) -> list[Failure]:
        """All that `forget_failures` would forget."""
        stored = [note for kind, local in _FAILURE_NOTES for note in self._cache.own.notes(kind, local=local).values()]
        unwritten = [note for (kind, _), note in list(self._unwritten.items()) if kind in (_FAILED, _REJECTED)]
        return [_restore(Failure, note.get("failure", note)) for note in (*stored, *unwritten)]

    def forget_failures(self) -> int:
        """Rejected artifacts are deleted, so that they are built anew. Returns how many failures there were."""
        store, count = self._cache.own, len(self.failures())
        rejected = store.notes(_REJECTED, local=True)
        for key in self._cache.all_keys():
            for entry in store.lookup(key) if any(name.startswith(key.digest) for name in rejected) else ():
                if entry.id in rejected:
                    store.remove(entry)
        self.forget_unwritten()
        for kind, local in (*_FAILURE_NOTES, (_TO_ANNOUNCE, True), (_STEPS, True)):
            for name in store.notes(kind, local=local):
                store.delete_note(kind, name, local=local)
        return count

    def disk_failures(self) -> list[str]:
        """The names of those that a full disk caused."""
        notes = list(self._unwritten.items())
        return [name for (kind, name), note in notes if kind == _FAILED and note["failure"]["kind"] == "disk"]

    def forget_disk_failures(self) -> None:
        for name in self.disk_failures():
            self._unwritten.pop((_FAILED, name), None)

    def forget_unwritten(self) -> None:
        self._unwritten.clear()

    def last_retry(self) -> object:
        """Changes when `announce_retry` is called in any process, which is how `kiln retry` reaches a server."""
        return self._cache.own.read_note("retry", "", local=True)

    def announce_retry(self, token: str) -> None:
        self._cache.own.write_note("retry", "", {"token": token}, local=True)

    def _read(self, kind: str, name: str) -> dict[str, Any] | None:
        return self._unwritten.get((kind, name)) or self._cache.read_note(kind, name)

    def _write(self, kind: str, name: str, note: dict[str, Any], *, local: bool) -> None:
        self._unwritten.pop((kind, name), None)
        # A stale note of the other reach would otherwise hide this one.
        self._cache.own.delete_note(kind, name, local=True)
        if not self._cache.own.write_note(kind, name, note, local=local):
            self._unwritten[kind, name] = note


def _restore(cls: type[_Record], note: dict[str, Any]) -> _Record:
    """A newer Kiln that shares the cache may have written more fields."""
    return cls(**{entry.name: note[entry.name] for entry in fields(cls) if entry.name in note})
