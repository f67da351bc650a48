"""The cache folder as a whole. Any number of threads, processes and hosts may use one at a time."""

import math
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..system import patient_files
from .archive import Packed
from .catalogue import Catalogue, Catalogued
from .claim import Claim, Locks
from .entry import Entry, Listed, Manifest, assemble, discard, manifest_bytes, relocated
from .errors import StoreError, is_disk_full
from .files import list_names, make_folder
from .identity import machine_id
from .key import DIGEST_LENGTH, Key
from .notes import Notes
from .records import FORMAT_VERSION, DamageError
from .scratch import Scratch, sweep_scratch

_ENTRY_NAME = re.compile(rf"[0-9a-f]{{{DIGEST_LENGTH}}}-[0-9a-f]{{8}}")
_LOOKUP_ATTEMPTS = 5

KERNEL_CHOICES = "attention"
"""The kind of the notes that say which kernel was timed fastest. They belong to no entry, and age as entries do."""
KEPT_FOLDER, KEPT_PREFIX = "backends", "tensorrt-"
"""Where a compiler's library keeps its files, and how their names start. Any other file there is the user's."""


class Store:
    """Construction touches no file. Everything lives in one subfolder of `root`, and the rest is left alone.

    A claim whose holder gives no sign of life for `claim_timeout_s` is taken over. A cache's users must agree on it.
    Unless it `evicts`, it grows past `max_bytes`. `on_damage` is told what was wrong with an entry that is deleted.
    """

    def __init__(
        self,
        root: Path,
        max_bytes: int,
        *,
        claim_timeout_s: float = 60.0,
        evicts: bool = True,
        on_damage: Callable[[str], object] | None = None,
    ) -> None:
        self.root = root.absolute()
        self.max_bytes = max_bytes
        self._home = self.root / f"v{FORMAT_VERSION}"
        self._entries = self._home / "entries"
        self._drafts = self._home / "tmp"
        self._locks = Locks(self._home / "locks", claim_timeout_s)
        self._evicts, self._on_damage = evicts, on_damage
        self._catalogue = Catalogue(self._entries, self._names, partial(self._read_manifests, heal=False))

    def lookup(self, key: Key) -> list[Entry]:
        """The intact variants of a key, newest first. Damaged ones are deleted."""
        found: list[Manifest] = []
        for _ in range(_LOOKUP_ATTEMPTS):
            folders = self._folders(key)
            current = _drop_replaced(self._read_manifests(folders, heal=True))
            found = [manifest for manifest in current if manifest.entry.key == key and self._is_intact(manifest)]
            # An entry that was replaced while it was being read must not look like a miss.
            if set(self._folders(key)) <= set(folders):
                break
        for manifest in found:
            manifest.mark_used()
        return [manifest.entry for manifest in _newest_first(found)]

    def publish(self, key: Key, variant: str, folder: Path, meta: Mapping[str, Any]) -> Entry:
        """Copy `folder` into the cache, all or nothing, in place of any earlier entry for the variant."""
        entry = self._add(key, variant, folder, meta, self._variant(key, variant))
        self._evict(spare=entry.id)
        return entry

    def adopt(self, unpacked: Iterable[Packed]) -> list[tuple[Entry, bool]]:
        """Publish an archive's entries with one walk of the cache. Gives each, and whether it is new.

        One that is here already keeps its id, and so what this machine has learnt about it.
        """
        present, adopted = self._by_variant(), []
        try:
            for packed in unpacked:
                earlier = present[packed.key, packed.variant]
                current = _drop_replaced(earlier)
                if current and packed.is_same_as(current[0]) and self._is_intact(current[0]):
                    current[0].mark_used()
                    adopted.append((current[0].entry, False))
                else:
                    adopted.append((self._add(packed.key, packed.variant, packed.path, packed.meta, earlier), True))
        finally:
            if adopted:
                self._evict(spare=adopted[-1][0].id)
        return adopted

    def _add(self, key: Key, variant: str, folder: Path, meta: Mapping[str, Any], earlier: list[Manifest]) -> Entry:
        generation = 1 + max((manifest.generation for manifest in earlier), default=0)
        try:
            with self._workspace(self._entries) as workspace:
                draft = assemble(workspace.path, key, variant, folder, meta, generation)
                target = patient_files.rename(draft.folder, self._entries / draft.entry.id)
        except OSError as error:
            if is_disk_full(error):
                message = f"The disk that holds the cache {self.root} is full. Free some space, or move the cache."
                raise StoreError(message, disk_full=True) from error
            raise StoreError(f"The artifact could not be copied into the cache {self.root}: {error}") from error
        except DamageError as error:
            raise StoreError(f"The cache {self.root} did not keep what was written to it: {error}") from error
        except (TypeError, ValueError) as error:
            raise StoreError(f"The artifact's description cannot be stored as JSON: {error}") from error
        return relocated(draft.entry, target)

    def remove(self, entry: Entry) -> None:
        """Delete this entry if the cache allows it. A later publish of the same variant stays."""
        # Otherwise a predecessor that a killed writer left behind would come back.
        _drop_replaced(self._variant(entry.key, entry.variant))
        discard(self._entries / entry.id)

    def remove_all(self, entries: Iterable[Entry]) -> None:
        """As `remove`, with one walk of the cache. Kernel choices go as they do in an eviction."""
        present, last_uses = self._by_variant(), []
        for entry in entries:
            last_uses += [each.last_used_ns() for each in _drop_replaced(present[entry.key, entry.variant])]
            discard(self._entries / entry.id)
        if last_uses:
            self._evict_choices(max(last_uses) if self._folders() else math.inf)

    def copy_out(self, entry: Entry, target: Path) -> None:
        """Copy an entry's files to a new folder, and check the copy, as they may have changed since the lookup.

        Raises FileNotFoundError if the entry is gone or damaged, and OSError if the copy cannot be made.
        """
        folder = entry.path.parent
        try:
            manifest = Manifest.read(folder)
            shutil.copytree(entry.path, target, copy_function=shutil.copyfile)
            target.chmod(0o700)
            replace(manifest, entry=replace(entry, path=target)).verify()
        except DamageError as error:
            self._heal(folder, DamageError(str(error).replace(str(target), str(entry.path))))
            raise FileNotFoundError(f"The entry {folder} is gone or damaged.") from error

    def keys(self) -> list[Key]:
        """The keys that have entries, the latest published first. Reads only manifests that it has not seen."""
        return list(dict.fromkeys(each.key for each in self._catalogue.current()))

    def overview(self) -> list[Catalogued]:
        """Each entry's key and size, the latest published first. Cheap enough to be asked for every second."""
        return self._catalogue.recent()

    def listing(self) -> list[Listed]:
        """Every entry, the latest used first. Reads manifests only, and counts as no use."""
        manifests = _newest_first(self._read_manifests(self._folders(), heal=False))
        listed = [Listed(each.entry, each.size_bytes(), each.last_used_ns() / 1e9) for each in manifests]
        return sorted(listed, key=lambda each: each.last_used, reverse=True)

    def clear(self) -> int:
        """Delete every entry that the cache allows, and say how many went.

        The kernel choices and the compilers' kept files go too. Other notes and running builds stay.
        """
        self._evict_choices(math.inf)
        for name in list_names(self.root / KEPT_FOLDER):
            if name.startswith(KEPT_PREFIX):
                with suppress(OSError):
                    patient_files.unlink(self.root / KEPT_FOLDER / name)
        folders = self._folders()
        before = self._read_manifests(folders, heal=False)
        for folder in folders:
            discard(folder)
        return len(before) - len(self._read_manifests(folders, heal=False))

    def size_bytes(self) -> int:
        """The size of all entries, which is what `max_bytes` caps."""
        return sum(manifest.size_bytes() for manifest in self._read_manifests(self._folders(), heal=False))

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
        self._catalogue.learn(_drop_replaced(self._read_manifests(self._folders(), heal=True)))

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
        notes = self._notes(kind, local)
        if kind == KERNEL_CHOICES:
            notes.mark_used(name)
        return notes.read(name)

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

    def _names(self, prefix: str = "") -> list[str]:
        return [name for name in list_names(self._entries) if name.startswith(prefix) and _ENTRY_NAME.fullmatch(name)]

    def _folders(self, key: Key | None = None) -> list[Path]:
        return [self._entries / name for name in self._names("" if key is None else key.digest)]

    def _by_variant(self) -> defaultdict[tuple[Key, str], list[Manifest]]:
        found = defaultdict(list)
        for manifest in self._read_manifests(self._folders(), heal=False):
            found[manifest.entry.key, manifest.entry.variant].append(manifest)
        return found

    def _variant(self, key: Key, variant: str) -> list[Manifest]:
        manifests = self._read_manifests(self._folders(key), heal=False)
        return [manifest for manifest in manifests if (manifest.entry.key, manifest.entry.variant) == (key, variant)]

    def _evict(self, spare: str) -> None:
        manifests = _drop_replaced(self._read_manifests(self._folders(), heal=True))
        if not self._evicts:
            return
        sizes = {manifest.folder: manifest.size_bytes() for manifest in manifests}
        excess = sum(sizes.values()) - self.max_bytes
        last_uses = []
        for manifest in sorted(manifests, key=lambda manifest: (manifest.last_used_ns(), manifest.published_ns)):
            if excess <= 0:
                break
            if manifest.entry.id != spare:
                last_uses.append(manifest.last_used_ns())
                discard(manifest.folder)
                excess -= sizes[manifest.folder] - manifest.size_bytes()
        if last_uses:
            self._evict_choices(max(last_uses))

    def _evict_choices(self, unused_since_ns: float) -> None:
        """Those of every machine, as a container may never come back under the same name."""
        for machine in list_names(self._home / "notes"):
            Notes(self._home / "notes" / machine, KERNEL_CHOICES).delete_unused_since(unused_since_ns)

    def _read_manifests(self, folders: list[Path], *, heal: bool) -> list[Manifest]:
        manifests = []
        for folder in folders:
            try:
                manifests.append(Manifest.read(folder))
            except DamageError as error:
                if heal:
                    self._heal(folder, error)
            except OSError:  # A network hiccup or a lack of rights is no reason to delete anything.
                continue
        return manifests

    def _is_intact(self, manifest: Manifest) -> bool:
        try:
            manifest.verify()
        except DamageError as error:
            self._heal(manifest.folder, error)
            return False
        except OSError:
            return False
        return True

    def _heal(self, folder: Path, error: DamageError) -> None:
        # Without its manifest, an entry is only on its way out.
        if self._on_damage is not None and manifest_bytes(folder) is not None:
            self._on_damage(str(error))
        discard(folder)


def _drop_replaced(manifests: list[Manifest]) -> list[Manifest]:
    """Keep the highest-ranking entry of each variant, and delete the others."""
    current: dict[tuple[Key, str], Manifest] = {}
    for manifest in sorted(manifests, key=lambda manifest: manifest.rank, reverse=True):
        if current.setdefault((manifest.entry.key, manifest.entry.variant), manifest) is not manifest:
            discard(manifest.folder)
    return list(current.values())


def _newest_first(manifests: list[Manifest]) -> list[Manifest]:
    return sorted(manifests, key=lambda manifest: manifest.published_ns, reverse=True)
