"""The owner's settings, from `settings.json` and the environment. A bad one is reported and left at its default."""

import difflib
import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError, confloat

from .. import backends
from .json_files import JsonFileError, read_json
from .setting_types import Flags, Folder, Recipes, Word, from_text, meant_path, one_of, unquoted
from .setting_types import nearest as nearest

SETTINGS_FORMAT = 1
FILE_NAME = "settings.json"
FILE_VARIABLE = "KILN_SETTINGS"
DEFAULT = "default"
APPLY = ("nodes", "everywhere")
LARGEST_NUMBER = 1e9
"""As good as no limit, and as gigabytes it still fits the systems' 64-bit counts of bytes."""
_LARGEST_FILE_MB = 1
_MOST_KEYS = 100
_NEAR_MISS = 0.85
_LONGEST_QUOTE = 200


@dataclass
class Settings:
    """`load_settings` checks the owner's values against these annotations, and numbers against `least`."""

    mode: Annotated[str, one_of("on", "off", "cache-only")] = "on"
    apply: Annotated[str, one_of(*APPLY)] = APPLY[0]
    cache_dir: Folder | None = None
    cache_gb: float = field(default=10.0, metadata={"least": 0.001})
    temp_dir: Folder | None = None
    timeout_s: float | None = field(default=None, metadata={"least": 1})
    memory_gb: float | None = field(default=None, metadata={"least": 0.1})
    graphs: bool = True
    prefetch: bool = True
    stall_s: float = field(default=120.0, metadata={"least": 1})
    turn_after_s: float = field(default=60.0, metadata={"least": 0})
    flags: Flags = field(default_factory=dict)
    recipe: Recipes = field(default_factory=dict)
    target: Word | None = None
    build_on_card: bool = False
    try_all: bool = False
    check_percent: float = field(default=1.0, metadata={"least": 0})

    origins: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    cache_doubt: str = ""
    """The problem that leaves open which cache the owner meant, or how large. Nothing may be evicted then."""

    @property
    def applies_everywhere(self) -> bool:
        return self.apply == APPLY[1] and self.mode != "off"

    def in_force(self) -> dict[str, tuple[Any, str]]:
        """Each setting's value and where it came from."""
        return {name: (getattr(self, name), self.origins.get(name, DEFAULT)) for name in _FIELDS}


_FIELDS = {entry.name: entry for entry in fields(Settings) if entry.name not in ("origins", "problems", "cache_doubt")}


def shown(value: Any) -> str:
    if value is None or value == {}:
        return "not set"
    return f"{value:g}" if isinstance(value, float) else json.dumps(value) if isinstance(value, dict) else str(value)


def load_settings(home: Path | None, environment: Mapping[str, str] = os.environ) -> Settings:
    """`home` is Kiln's folder in ComfyUI's user directory. The environment wins over the file."""
    reader = _Reader(environment)
    reader.read_file(home)
    reader.read_variables()
    settings = reader.settings
    # Any name that is not known may be a try at the cap.
    if reader.unknown_names and "cache_gb" not in settings.origins:
        settings.cache_doubt = settings.cache_doubt or reader.unknown_names[0]
    return settings


class _Reader:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.settings, self._environment = Settings(), environment
        self.unknown_names: list[str] = []
        """The problems that are about one."""

    def read_file(self, home: Path | None) -> None:
        named = unquoted(self._environment.get(FILE_VARIABLE, ""))
        try:
            path = meant_path(named, self._environment).absolute() if named else home and home / FILE_NAME
        except ValueError as error:
            self._report(f"{FILE_VARIABLE} = {_quoted(named)} {error}", doubts_cache=True)
            return
        if not (path and (named or os.path.lexists(path))):
            return
        try:
            content = self._content(path)
        except JsonFileError as error:
            self._report(f"{path} was not used: {error}", doubts_cache=True)
            return
        if (version := content.pop("version", SETTINGS_FORMAT)) not in (SETTINGS_FORMAT, str(SETTINGS_FORMAT)):
            problem = f"{path} has version {_quoted(version)}, and was read as version {SETTINGS_FORMAT}."
            self._report(problem, doubts_cache="cache_gb" not in content)
        for name, value in content.items():
            self._apply(name, value, str(path), base=path.parent)

    def read_variables(self) -> None:
        names = {f"KILN_{name.upper()}": name for name in _FIELDS}
        for variable, name in names.items():
            if value := unquoted(self._environment.get(variable, "")):
                self._apply(name, value, variable, base=Path())
        known = [FILE_VARIABLE, *names]
        # Other programs may use the prefix too, so only a near miss is reported.
        for variable in sorted(name for name in self._environment if name.upper().startswith("KILN")):
            for meant in difflib.get_close_matches(variable.upper(), known, n=1, cutoff=_NEAR_MISS):
                if meant != variable:
                    self._report_unknown(f"The variable {variable} is not a setting; did you mean {meant}?")

    def _content(self, path: Path) -> dict[str, Any]:
        repeated: list[str] = []

        def by_plain_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            pairs = [(name.strip().lower().replace("-", "_"), value) for name, value in pairs]
            repeated.extend(name for name, count in Counter(name for name, _ in pairs).items() if count > 1)
            return dict(pairs)

        content = read_json(path, _LARGEST_FILE_MB, object_pairs_hook=by_plain_names)
        if not isinstance(content, dict):
            raise JsonFileError('it must hold one object, such as {"cache_gb": 20}.')
        if len(content) > _MOST_KEYS:
            raise JsonFileError(f"it has {len(content):,} keys, and the limit is {_MOST_KEYS}.")
        for name in repeated[:_MOST_KEYS]:
            problem = f"{path}: {_quoted(name)} is set twice; the last counts."
            self._report(problem, doubts_cache=name.startswith("cache_"))
        return content

    def _apply(self, name: str, value: Any, origin: str, base: Path) -> None:
        if name not in _FIELDS:
            hint = f'did you mean "{nearest(name, _FIELDS)}"?'
            self._report_unknown(f"{origin}: {_quoted(name)} is not a setting; {hint}")
        elif value is not None:
            rule: Any = _FIELDS[name].type
            if (least := _FIELDS[name].metadata.get("least")) is not None:
                number = confloat(ge=least, le=LARGEST_NUMBER, strict=True, allow_inf_nan=False)
                rule = Annotated[number, from_text(float)]
            try:
                read = TypeAdapter(rule).validate_python(value, context=self._environment)
            except ValidationError as error:
                problem = f"{origin}: {name} = {_quoted(value)} {_advice(error, least)}"
                self._report(problem, doubts_cache=name.startswith("cache_"))
            else:
                setattr(self.settings, name, (base / read).absolute() if isinstance(read, Path) else read)
                self.settings.origins[name] = origin

    def _report(self, problem: str, *, doubts_cache: bool) -> None:
        self.settings.problems.append(problem)
        if doubts_cache and not self.settings.cache_doubt:
            self.settings.cache_doubt = problem

    def _report_unknown(self, problem: str) -> None:
        self.settings.problems.append(problem)
        self.unknown_names.append(problem)


def _quoted(value: Any) -> str:
    # Half of a surrogate pair is valid JSON, and no log or page could take it.
    text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def _advice(error: ValidationError, least: float | None) -> str:
    """The first flaw in the owner's terms. Pydantic's own messages speak of Python's types, and suggest nothing."""
    flaw = error.errors()[0]
    match flaw["type"]:
        case "greater_than_equal":
            return f"is too small; the nearest valid value is {least:g}."
        case "float_type" | "finite_number" | "less_than_equal":
            return f"must be a plain number from {least:g} to {LARGEST_NUMBER:.0f}."
        case "bool_type" | "bool_parsing":
            return "must be true or false."
        case "list_type":
            return f"must give a list, such as [{_quoted(flaw['input'])}]."
        case "dict_type":
            return f'must be an object by backend, such as {{"{backends.NAMES[0]}": ...}}.'
    return flaw["msg"].removeprefix("Value error, ")
