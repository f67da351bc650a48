"""`kiln cache list|prune|clear|export|import`"""

import argparse
import importlib.metadata
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..backends import NAMES
from ..backends.source import source_digest
from ..runtime.artifacts.cache import GB
from ..runtime.artifacts.history import History
from ..runtime.privacy import names_home_folder
from ..store import ArchiveError, Entry, Listed, Packed, Scratch, Store, StoreError, unpack_archive, write_archive
from .context import FAILED, SUCCESS, CommandError, Context, add_cache_arguments, counted
from .numbers import at_least

_DAY_S = 24 * 3600
_MB = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add(name: str, act: object, summary: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        action.set_defaults(act=act)
        add_cache_arguments(action)
        return action

    add("list", _list, "show the entries, the latest used first")
    prune = add("prune", _prune, "delete the least recently used entries")
    prune.add_argument("--max-gb", type=at_least(0.0), metavar="GB", help="keep this much (default: cache_gb)")
    prune.add_argument("--unused-days", type=at_least(0.0), metavar="DAYS", help="delete what was unused for so long")
    prune.add_argument("--dry-run", action="store_true", help="only show what would go")
    add("clear", _clear, "delete all entries, and the choices of kernels")
    export = add("export", _export, "write the entries and their timings to a zip file")
    export.add_argument("archive", type=Path, metavar="FILE")
    export.add_argument("--with-paths", action="store_true", help="include entries that name your home folder")
    take = add("import", _import, "add the entries of a zip file that you trust")
    take.add_argument("archive", type=Path, metavar="FILE")
    take.add_argument("--max-gb", type=at_least(0.0), metavar="GB", help="refuse more than this (default: cache_gb)")


def run(options: argparse.Namespace, context: Context) -> int:
    # Not `context.cache`, which would put another folder in the place of a read-only one.
    options.act(options, context, Store(context.cache_folder, int(context.settings.cache_gb * GB)))
    return SUCCESS


def _list(_: argparse.Namespace, context: Context, store: Store) -> None:
    listing = store.listing()
    data = {"folder": store.root, "max_bytes": store.max_bytes, **_described(listing)}
    total = f"{_amount(listing)} in {store.root}, which may take {context.settings.cache_gb:g} GB."
    context.answer(data, "\n".join([*_table(listing), total]))


def _require_settings(context: Context, outcome: str) -> None:
    if doubt := context.settings.cache_doubt:
        raise CommandError(f"{outcome}, as the settings must be mended first. {doubt}")


def _prune(options: argparse.Namespace, context: Context, store: Store) -> None:
    _require_settings(context, "Nothing was deleted")
    if not options.dry_run:
        store.sweep()
    room = store.max_bytes if options.max_gb is None else options.max_gb * GB
    oldest = -math.inf if options.unused_days is None else time.time() - options.unused_days * _DAY_S
    chosen = []
    for listed in store.listing():
        room -= listed.size_bytes
        if room < 0 or listed.last_used < oldest:
            chosen.append(listed)
    if not options.dry_run:
        store.remove_all(listed.entry for listed in chosen)
        if left := {listed.entry.id for listed in chosen} & {listed.entry.id for listed in store.listing()}:
            raise CommandError(f"{counted(len(left), 'entry')} in {store.root} could not be deleted.", FAILED)
    total = f"{'Would delete' if options.dry_run else 'Deleted'} {_amount(chosen)} from {store.root}."
    context.answer({"dry_run": options.dry_run, **_described(chosen)}, "\n".join([*_table(chosen), total]))


def _clear(_: argparse.Namespace, context: Context, store: Store) -> None:
    _require_settings(context, "Nothing was deleted")
    before = {listed.entry.id for listed in store.listing()}
    removed = store.clear()
    if left := before & {listed.entry.id for listed in store.listing()}:
        raise CommandError(f"{counted(len(left), 'entry')} in {store.root} could not be deleted.", FAILED)
    context.answer({"removed": removed}, f"Deleted {counted(removed, 'entry')} from {store.root}.")


def _export(options: argparse.Namespace, context: Context, store: Store) -> None:
    path: Path = options.archive
    if path.is_dir() or not path.parent.is_dir():
        raise CommandError(f"{path} cannot be written: name a file in a folder that exists.")
    # The least recently used first, so that an import keeps the order.
    if not (entries := [listed.entry for listed in reversed(store.listing())]):
        raise CommandError(f"The cache in {store.root} is empty, so there is nothing to export.", FAILED)
    history = History(context.cache)
    private = [] if options.with_paths else list(filter(_names_home_folder, entries))
    entries = [entry for entry in entries if entry not in private]
    trusted = [(entry, {"speedup": history.speedup(entry)}) for entry in entries if not history.rejection(entry)]
    try:
        count = len(write_archive(path, trusted))
    except OSError as error:
        raise CommandError(f"{path} could not be written: {error}.", FAILED) from error
    left_out = len(entries) - count
    text = f"Wrote {counted(count, 'entry')} to {path}."
    if left_out:
        text += f" Left out {left_out}: damaged, or rejected by this machine."
    if private:
        text += f" Left out {len(private)} in which a compiler wrote your home folder; --with-paths includes them."
    context.answer({"archive": path.absolute(), "exported": count, "left_out": left_out + len(private)}, text)


def _names_home_folder(entry: Entry) -> bool:
    try:
        files = (path.read_bytes() for path in entry.path.rglob("*") if path.is_file())
        return names_home_folder(json.dumps(entry.meta, ensure_ascii=False).encode()) or any(
            map(names_home_folder, files)
        )
    except OSError:
        return False  # The archive's writer leaves it out as damaged.


def _import(options: argparse.Namespace, context: Context, store: Store) -> None:
    _require_settings(context, "Nothing was imported")
    path: Path = options.archive
    if not path.is_file():
        raise CommandError(f"There is no file {path}.")
    if not store.writable():
        raise CommandError(f"The cache {store.root} cannot be written.", FAILED)
    context.warn("Artifacts are machine code that ComfyUI will run. Import only archives from people you trust.")
    limit = store.max_bytes if options.max_gb is None else int(options.max_gb * GB)
    history = History(context.cache)
    with Scratch(context.temp) as scratch:
        try:
            unpacked = unpack_archive(path, scratch.path, limit)
            speedups = list(map(_speedup, unpacked))
        except ArchiveError as error:
            advice = " Raise it with --max-gb or the setting cache_gb." if error.too_large else ""
            raise CommandError(f"Nothing was imported from {path}: {error}.{advice}") from error
        except OSError as error:
            cause = f"it could not be read, or not be unpacked into {context.temp}: {error.strerror or error}"
            raise CommandError(f"Nothing was imported from {path}: {cause}.", FAILED) from error
        try:
            adopted = store.adopt(unpacked)
        except StoreError as error:
            raise CommandError(str(error), FAILED) from error
    for (entry, _), speedup in zip(adopted, speedups, strict=True):
        if speedup is not None and history.speedup(entry) is None:
            history.note_speedup(entry, speedup)
    entries, added = [entry.id for entry, _ in adopted], sum(is_new for _, is_new in adopted)
    present = len(entries) - added
    if evicted := set(entries) - {listed.entry.id for listed in store.listing()}:
        message = f"{len(evicted)} of the archive's {len(entries)} entries do not fit. Raise the setting cache_gb."
        raise CommandError(message, FAILED)
    text = f"Imported {counted(added, 'entry')} into {store.root}; {present} already there."
    context.answer({"folder": store.root, "imported": added, "present": present}, text)


def _speedup(packed: Packed) -> float | None:
    speedup = packed.notes.get("speedup")
    if speedup is not None and not (isinstance(speedup, (int, float)) and 0 < speedup < math.inf):
        raise ArchiveError(f"it gives {speedup!r} as a speed-up")
    return speedup


def _described(listing: list[Listed]) -> dict[str, Any]:
    entries = [
        {
            "id": listed.entry.id,
            "recipe": listed.entry.meta.get("recipe"),
            "size_bytes": listed.size_bytes,
            "last_used": listed.last_used,
            "key": dict(listed.entry.key.parts),
            "stale": _why_stale(listed.entry.key.parts),
        }
        for listed in listing
    ]
    return {"size_bytes": sum(listed.size_bytes for listed in listing), "entries": entries}


def _why_stale(parts: Mapping[str, str]) -> str | None:
    """Why this installation would never use the entry. Another that shares the cache still may."""
    backend = parts.get("backend", "")
    if backend in NAMES and parts.get(f"{backend} backend") not in (None, source_digest(backend)):
        return "built by another Kiln"
    torch = importlib.metadata.version("torch").partition("+")[0]
    return None if parts.get("torch", torch).partition("+")[0] == torch else f"built for torch {parts['torch']}"


def _amount(listing: list[Listed]) -> str:
    return f"{counted(len(listing), 'entry')} ({sum(listed.size_bytes for listed in listing) / _MB:.1f} MB)"


def _table(listing: list[Listed]) -> list[str]:
    rows = [("REGION", "BACKEND", "RECIPE", "TARGET", "WEIGHTS", "MB", "LAST USED", "STALE")]
    for listed in listing:
        parts = listed.entry.key.parts
        hardware = parts.get("gpu") or parts.get("target", "cpu")
        rows.append(
            (
                parts.get("region", ""),
                parts.get("backend", ""),
                str(listed.entry.meta.get("recipe", "not compilable")),
                "cpu" if hardware.startswith("cpu") else hardware,  # without its long list of features
                parts.get("weight types", ""),
                f"{listed.size_bytes / _MB:.1f}",
                time.strftime("%Y-%m-%d %H:%M", time.localtime(listed.last_used)),
                _why_stale(parts) or "",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if listing else []
