"""The cache folder as a whole. Any number of threads, processes and hosts may use one at a time."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .claim import Claim, Locks
from .entry import Entry, Listed, Manifest, assemble, discard, relocated
from .errors import StoreError, is_disk_full
from .files import list_names, make_folder
from .identity import machine_id
from .key import DIGEST_LENGTH, Key
from .notes import Notes
from .records import FORMAT_VERSION, DamageError
from .scratch import Scratch, sweep_scratch

_ENTRY_NAME = re.compile(rf"[0-9a-f]{{{DIGEST_LENGTH}}}-[0-9a-f]{{8}}")
_LOOKUP_ATTEMPTS = 5


class Store:
    """Construction touches no file. Everything lives in one subfolder of `root`, and the rest is left alone.

    A claim whose holder gives no sign of life for `claim_timeout_s` is taken over. A cache's users must agree on it.
    """

    def __init__(self, root: Path, max_bytes: int, *, claim_timeout_s: float = 60.0) -> None:
        self.root = root.absolute()
        self.max_bytes = max_bytes
        self._home = self.root / f"v{FORMAT_VERSION}"
        self._entries = self._home / "entries"
        self._drafts = self._home / "tmp"
        self._locks = Locks(self._home / "locks", claim_timeout_s)
        self._published: dict[Path, tuple[int, Key]] = {}

    def lookup(self, key: Key) -> list[Entry]:
        """The intact variants of a key, newest first. Damaged ones are deleted."""
        found: list[Manifest] = []
        for _ in range(_LOOKUP_ATTEMPTS):
            folders = self._folders(key)
            current = _drop_replaced(_read_manifests(folders, heal=True))
            found = [manifest for manifest in current if manifest.entry.key == key and _is_intact(manifest)]
            # An entry that was replaced while it was being read must not look like a miss.
            if set(self._folders(key)) <= set(folders):
                break
        for manifest in found:
            manifest.mark_used()
        return [manifest.entry for manifest in _newest_first(found)]

    def publish(self, key: Key, variant: str, folder: Path, meta: Mapping[str, Any]) -> Entry:
        """Copy `folder` into the cache, all or nothing, in place of any earlier entry for the variant."""
        generation = 1 + max((manifest.generation for manifest in self._variant(key, variant)), default=0)
        try:
            with self._workspace(self._entries) as workspace:
                draft = assemble(workspace.path, key, variant, folder, meta, generation)
                target = draft.folder.rename(self._entries / draft.entry.id)
        except OSError as error:
            if is_disk_full(error):
                message = f"The disk that holds the cache {self.root} is full. Free some space, or move the cache."
                raise StoreError(message, disk_full=True) from error
            raise StoreError(f"The artifact could not be copied into the cache {self.root}: {error}") from error
        except DamageError as error:
            raise StoreError(f"The cache {self.root} did not keep what was written to it: {error}") from error
        except (TypeError, ValueError) as error:
            raise StoreError(f"The artifact's description cannot be stored as JSON: {error}") from error
        self._evict(spare=target)
        return relocated(draft.entry, target)

    def remove(self, entry: Entry) -> None:
        """Delete this entry if the cache allows it. A later publish of the same variant stays."""
        # Otherwise a predecessor that a killed writer left behind would come back.
        _drop_replaced(self._variant(entry.key, entry.variant))
        discard(self._entries / entry.id)

    def keys(self) -> list[Key]:
        """The keys that have entries, the latest published first. Reads only manifests that it has not seen."""
        folders, seen = self._folders(), self._published
        known = {folder: seen[folder] for folder in folders if folder in seen}
        for manifest in _read_manifests([folder for folder in folders if folder not in known], heal=False):
            known[manifest.folder] = (manifest.published_ns, manifest.entry.key)
        self._published = known
        return list(dict.fromkeys(key for _, key in sorted(known.values(), key=lambda pair: -pair[0])))

    def listing(self) -> list[Listed]:
        """Every entry, the latest used first. Reads manifests only, and counts as no use."""
        manifests = _newest_first(_read_manifests(self._folders(), heal=False))
        listed = [Listed(each.entry, each.size_bytes(), each.last_used_ns() / 1e9) for each in manifests]
        return sorted(listed, key=lambda each: each.last_used, reverse=True)

    def clear(self) -> int:
        """Delete every entry that the cache allows, and say how many went. Notes and running builds stay."""
        folders = self._folders()
        before = _read_manifests(folders, heal=False)
        for folder in folders:
            discard(folder)
        return len(before) - len(_read_manifests(folders, heal=False))

    def size_bytes(self) -> int:
        """The size of all entries, which is what `max_bytes` caps."""
        return sum(manifest.size_bytes() for manifest in _read_manifests(self._folders(), heal=False))

    def writable(self) -> bool:
        """Found by writing, since permission bits say nothing of read-only mounts and full disks."""
        try:
            with self._workspace(self._entries) as workspace:
                (workspace.path / "probe").write_bytes(b"kiln")
        except OSError:
            return False
        return True

    def claim(self, key: Key) -> Claim | None:
        """The right to build a key, or None while another has it: ask again later. Look the key up again once held.

        A cache that cannot be written grants every claim, as nobody should wait for a lock that cannot be taken.
        """
        if self._locks.is_taken(key.digest):
            return None
        try:
            with self._workspace(self._locks.folder) as workspace:
                return self._locks.take(key.digest, workspace.path)
        except OSError:
            return Claim(None)

    def sweep(self) -> None:
        """Delete what dead processes left: drafts, locks, and half-deleted or replaced entries."""
        sweep_scratch(self._drafts)
        self._locks.sweep()
        _drop_replaced(_read_manifests(self._folders(), heal=True))

    def write_note(self, kind: str, name: str, data: dict[str, Any], *, local: bool) -> bool:
        """Replace a note atomically, and say whether that worked. Only this machine sees a `local` note."""
        notes = self._notes(kind, local)
        try:
            with self._workspace(notes.folder) as workspace:
                notes.write(name, data, workspace.path)
        except OSError:
            return False
        return True

    def read_note(self, kind: str, name: str, *, local: bool) -> dict[str, Any] | None:
        return self._notes(kind, local).read(name)

    def delete_note(self, kind: str, name: str, *, local: bool) -> None:
        self._notes(kind, local).delete(name)

    def notes(self, kind: str, *, local: bool) -> dict[str, dict[str, Any]]:
        return self._notes(kind, local).all()

    def _notes(self, kind: str, local: bool) -> Notes:
        return Notes(self._home / "notes" / (machine_id() if local else "shared"), kind)

    def _workspace(self, destination: Path) -> Scratch:
        """A private folder in which to prepare something that is then renamed into `destination`."""
        for folder in (destination, self._drafts):
            make_folder(folder, owned_from=self._home)
        return Scratch(self._drafts)

    def _folders(self, key: Key | None = None) -> list[Path]:
        prefix = "" if key is None else key.digest
        names = list_names(self._entries)
        return [self._entries / name for name in names if name.startswith(prefix) and _ENTRY_NAME.fullmatch(name)]

    def _variant(self, key: Key, variant: str) -> list[Manifest]:
        manifests = _read_manifests(self._folders(key), heal=False)
        return [manifest for manifest in manifests if (manifest.entry.key, manifest.entry.variant) == (key, variant)]

    def _evict(self, spare: Path) -> None:
        manifests = _drop_replaced(_read_manifests(self._folders(), heal=True))
        sizes = {manifest.folder: manifest.size_bytes() for manifest in manifests}
        excess = sum(sizes.values()) - self.max_bytes
        for manifest in sorted(manifests, key=lambda manifest: (manifest.last_used_ns(), manifest.published_ns)):
            if excess <= 0:
                return
            if manifest.folder != spare:
                discard(manifest.folder)
                excess -= sizes[manifest.folder] - manifest.size_bytes()


def _read_manifests(folders: list[Path], *, heal: bool) -> list[Manifest]:
    manifests = []
    for folder in folders:
        try:
            manifests.append(Manifest.read(folder))
        except DamageError:
            if heal:
                discard(folder)
        except OSError:  # A network hiccup or a lack of rights is no reason to delete anything.
            continue
    return manifests


def _is_intact(manifest: Manifest) -> bool:
    try:
        manifest.verify()
    except DamageError:
        discard(manifest.folder)
        return False
    except OSError:
        return False
    return True


def _drop_replaced(manifests: list[Manifest]) -> list[Manifest]:
    """Keep the highest-ranking entry of each variant, and delete the others."""
    current: dict[tuple[Key, str], Manifest] = {}
    for manifest in sorted(manifests, key=lambda manifest: manifest.rank, reverse=True):
        if current.setdefault((manifest.entry.key, manifest.entry.variant), manifest) is not manifest:
            discard(manifest.folder)
    return list(current.values())


def _newest_first(manifests: list[Manifest]) -> list[Manifest]:
    return sorted(manifests, key=lambda manifest: manifest.published_ns, reverse=True)
