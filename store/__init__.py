"""The artifact cache: keys, atomic publishing, build locks, notes and eviction. See docs/cache.md."""

from .archive import Packed, unpack_archive, write_archive
from .catalogue import Catalogued
from .claim import Claim
from .entry import Entry, Listed
from .errors import ArchiveError, StoreError
from .identity import machine_id
from .key import Key
from .records import FORMAT_VERSION
from .room import has_room
from .scratch import Scratch, abandoned_scratch, sweep_scratch
from .store import KEPT_FOLDER, KEPT_PREFIX, KERNEL_CHOICES, Store

__all__ = [
    "FORMAT_VERSION",
    "KEPT_FOLDER",
    "KEPT_PREFIX",
    "KERNEL_CHOICES",
    "ArchiveError",
    "Catalogued",
    "Claim",
    "Entry",
    "Key",
    "Listed",
    "Packed",
    "Scratch",
    "Store",
    "StoreError",
    "abandoned_scratch",
    "has_room",
    "machine_id",
    "sweep_scratch",
    "unpack_archive",
    "write_archive",
]
