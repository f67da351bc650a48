"""Checks, for each call, that what a trace assumed about options and code still holds."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from ...contract import messages
from ...contract.code import ATTENTION, STOCK, fingerprint, is_stock
from ...contract.packs import blame, is_pack_module, local_name, pack_named_in, pack_of, shared_name
from ...contract.values import OPAQUE, Spec, encode_or_opaque, frozen
from .. import host
from ..blocks.bindings import Bindings

Options = dict[str, Any] | None
_NOTHING: Mapping[str, Any] = {}
_BY_POSITION = ("attn1", "attn2")


class Miss(NamedTuple):
    reason: str
    foreign: bool
    """Whether someone else's code is in the way, so that a rebuild would not help."""


def _table(options: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """A patch table, without the attention replacements that are meant for other blocks."""
    table: Mapping[str, Any] = options.get(name) or _NOTHING
    if name != "patches_replace" or not table or not isinstance(block := options.get("block"), tuple):
        return table
    places = (block, (*block[:2], options.get("block_index", 0)))
    return {key: row for key, row in table.items() if key not in _BY_POSITION or any(at in row for at in places)}


def replaces_attention_in_stage(options: Mapping[str, Any]) -> bool:
    """Of any block in the call's stage, whatever its `block_index`."""
    if not (table := options.get("patches_replace")):
        return False
    places = [place for name in _BY_POSITION for place in table.get(name, ())]
    if not isinstance(block := options.get("block"), tuple):
        return bool(places)
    return any(not isinstance(place, tuple) or place[:2] == block[:2] for place in places)


def patches_attention(options: Options) -> bool:
    """A forecast that saves a trace. The guards decide."""
    if not options:
        return False
    patches = _table(options, "patches")
    return replaces_attention_in_stage(options) or any(str(name).startswith("attn") for name in patches)


def patch_names(options: Options) -> tuple[str, ...]:
    return tuple(str(key) for name in messages.PATCH_TABLES for key in _table(options or _NOTHING, name))


def describe_options(options: Options) -> dict[str, Any]:
    """For the worker. Text is withheld, since other packs keep prompts here and requests end up in reproducers."""
    options = options or {}
    described: dict[str, Any] = {name: _describe(value) for name, value in options.items() if isinstance(name, str)}
    for name in messages.PATCH_TABLES:
        described[name] = {key: OPAQUE for key in _table(options, name) if isinstance(key, str)}
    return described


def _describe(value: Any) -> Spec:
    spec = encode_or_opaque(value)
    return OPAQUE if "'str'" in repr(spec) or "'dict'" in repr(spec) else spec


def changed_attribute(guards: messages.Guards, attributes: Mapping[str, Mapping[str, Spec]]) -> str | None:
    """The name of one that the trace read and that differs in this block. The block's snapshot watches from then on."""
    for path, name, spec in guards.get("attributes", ()):
        own = attributes.get(path, _NOTHING).get(name, messages.ABSENT)
        # Most are plain values, which need no freezing to be compared.
        if own != tuple(spec) and own != frozen(spec):
            return name
    return None


class Guards:
    def __init__(self, guards: messages.Guards, *, numbers_blocks: bool = False) -> None:
        """With `numbers_blocks` the region sets `block_index` itself, so the call's own says nothing."""
        self._numbers_blocks = numbers_blocks
        self._absent: dict[str, set[str]] = defaultdict(set)
        """By patch table, with "" for the options themselves."""
        self._present: list[tuple[str, str, str]] = []
        for (*table, name), state in guards["presence"]:
            if state == "absent":
                self._absent["".join(table)].add(name)
            else:
                self._present.append(("".join(table), name, state))
        self._values = [(path[0], frozen(spec)) for path, spec in guards["values"]]
        self._keys = [("".join(path), set(names)) for path, names in guards["keys"]]

        self._code = [(local_name(module), path, mark) for module, path, mark in guards["code"]]
        self._bindings: Bindings | None = None
        self._attention: Any = None
        self._code_miss: Miss | None = None

    def miss(self, options: Options) -> Miss | None:
        return self.code_miss() or self.options_miss(options or _NOTHING)

    def hold(self, options: Options) -> bool:
        return self.miss(options) is None

    def options_miss(self, options: Mapping[str, Any]) -> Miss | None:
        if self._numbers_blocks and replaces_attention_in_stage(options):
            return Miss("a patch replaces its attention", foreign=True)
        for table, names in self._absent.items():
            entries = _table(options, table) if table else options
            if entries and not names.isdisjoint(entries):
                name = min(names.intersection(entries))
                if table:
                    return Miss(f"the patch {name} reaches it{_blame_patch(entries[name])}", foreign=True)
                return Miss(f"the option {name} is now set", foreign=False)
        for table, name, state in self._present:
            if messages.presence(_table(options, table) if table else options, name) != state:
                return Miss(f"the option {name} changed", foreign=False)
        for name, spec in self._values:
            if _describe(options.get(name)) != spec:
                return Miss(f"the option {name} changed", foreign=False)
        for table, names in self._keys:
            if (set(_table(options, table)) if table else {*options, *messages.PATCH_TABLES}) != names:
                return Miss(f"the {table or 'options'} changed", foreign=False)
        return None

    def code_miss(self) -> Miss | None:
        """Fingerprints are only taken again when some name has come to mean another object."""
        if self._bindings is None or self._attention is not host.attention_function() or not self._bindings.hold():
            code = self._code
            if any(mark == ATTENTION for *_, mark in code):
                # The trace stopped at the attention function, since any exact kernel will do.
                code = [*code, *((module, path, STOCK) for module, path in host.functions_behind_attention())]
            try:
                bindings = Bindings((module, path) for module, path, _ in code)
            except (KeyError, AttributeError):
                return Miss("ComfyUI's code changed", foreign=False)
            self._code_miss = _compare_code(code)
            self._bindings, self._attention = bindings, host.attention_function()
        return self._code_miss


def _blame_patch(row: Any) -> str:
    """A row of `patches` is a list, and one of `patches_replace` a table by place."""
    patches = row.values() if isinstance(row, dict) else row if isinstance(row, list) else [row]
    return next(filter(None, map(blame, patches)), "")


def _owner_of(module: str) -> str:
    if is_pack_module(module):
        return f"the pack {pack_named_in(module)}"
    return "torch" if module.partition(".")[0] == "torch" else "ComfyUI"


def _compare_code(code: list[tuple[str, str, str]]) -> Miss | None:
    changed = None
    for module, path, mark in code:
        target = attrgetter(path)(sys.modules[module])
        if mark == ATTENTION and not (is_stock(target) and target is host.attention_function()):
            return Miss(f"another pack replaced the attention function{blame(target)}", foreign=True)
        if is_stock(target) if mark in (STOCK, ATTENTION) else fingerprint(target) == mark:
            continue
        # A pack that has been updated is not in its own way.
        shared = shared_name(module)
        is_own = is_pack_module(shared) and pack_of(target) == pack_named_in(shared)
        if (callable(target) or isinstance(target, property)) and not (is_stock(target) or is_own):
            return Miss(f"another pack replaced {path}{blame(target)}", foreign=True)
        changed = changed or Miss(f"{_owner_of(shared)} was updated: {path} in {shared} changed", foreign=False)
    return changed
