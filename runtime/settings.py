"""The owner's settings, from `settings.json` and the environment. A bad one is reported and left at its default."""

import difflib
import json
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import backends
from .json_errors import describe_json_error

SETTINGS_FORMAT = 1
FILE_NAME = "settings.json"
FILE_VARIABLE = "KILN_SETTINGS"
DEFAULT = "default"
_NEAR_MISS = 0.85


@dataclass
class Settings:
    mode: str = "on"
    cache_dir: Path | None = None
    cache_gb: float = 10.0
    temp_dir: Path | None = None
    timeout_s: float | None = None
    memory_gb: float | None = None
    stall_s: float = 120.0
    turn_after_s: float = 60.0
    flags: dict[str, list[str]] = field(default_factory=dict)
    recipe: dict[str, str] = field(default_factory=dict)
    target: str | None = None

    origins: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def in_force(self) -> dict[str, tuple[Any, str]]:
        """Each setting's value and where it came from."""
        return {name: (getattr(self, name), self.origins.get(name, DEFAULT)) for name in _READERS}


def shown(value: Any) -> str:
    if value is None or value == {}:
        return "not set"
    return f"{value:g}" if isinstance(value, float) else json.dumps(value) if isinstance(value, dict) else str(value)


def nearest(word: object, valid: Collection[str]) -> str:
    return difflib.get_close_matches(str(word).lower(), valid, n=1, cutoff=0)[0]


def _one_of(*valid: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if value not in valid:
            raise ValueError(f'must be one of {", ".join(valid)}; did you mean "{nearest(value, valid)}"?')
        return str(value)

    return read


def _number(least: float) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"must be a plain number, {least:g} or more.")
        if number < least:
            raise ValueError(f"is too small; the nearest valid value is {least:g}.")
        return number

    return read


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text that is not empty.")
    if not value.isprintable():
        raise ValueError(r'holds a control character. In JSON, write "C:\\temp" or "C:/temp".')
    return value


def _folder(value: Any) -> Path:
    try:
        os.fsencode(_text(value))
    except UnicodeEncodeError as error:
        raise ValueError(f"cannot be a path in this locale ({error.encoding}). Set PYTHONUTF8=1.") from error
    return Path(os.path.expanduser(value))


def _texts(value: Any) -> list[str]:
    if not isinstance(value, list):
        raise ValueError(f"must give a list, such as [{json.dumps(value)}].")
    return list(map(_text, value))


def _by_backend(read_one: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    def read(value: Any) -> dict[str, Any]:
        try:
            table = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            table = None
        if not isinstance(table, dict):
            raise ValueError(f'must be an object by backend, such as {{"{backends.NAMES[0]}": ...}}.')
        for name in table.keys() - backends.NAMES:
            raise ValueError(f'names the unknown backend "{name}"; did you mean "{nearest(name, backends.NAMES)}"?')
        return {name: read_one(entry) for name, entry in table.items()}

    return read


_READERS: dict[str, Callable[[Any], Any]] = {
    "mode": _one_of("on", "off", "cache-only"),
    "cache_dir": _folder,
    "cache_gb": _number(0.001),
    "temp_dir": _folder,
    "timeout_s": _number(1),
    "memory_gb": _number(0.1),
    "stall_s": _number(1),
    "turn_after_s": _number(0),
    "flags": _by_backend(_texts),
    "recipe": _by_backend(_text),
    "target": _text,
}


def load_settings(home: Path | None, environment: Mapping[str, str] = os.environ) -> Settings:
    """`home` is Kiln's folder in ComfyUI's user directory. The environment wins over the file."""
    settings = Settings()
    named = _variable(environment, FILE_VARIABLE)
    path = Path(os.path.expanduser(named)).absolute() if named else home and home / FILE_NAME
    if path and (named or os.path.lexists(path)):
        for name, value in _read_file(path, settings.problems).items():
            _apply(settings, name, value, str(path), base=path.parent)
    for name in _READERS:
        if value := _variable(environment, variable := _variable_name(name)):
            _apply(settings, name, value, variable, base=Path())
    known = [FILE_VARIABLE, *map(_variable_name, _READERS)]
    # Other programs may use the prefix too, so only a near miss is reported.
    for variable in sorted(name for name in environment if name.upper().startswith("KILN") and name not in known):
        for meant in difflib.get_close_matches(variable.upper(), known, n=1, cutoff=_NEAR_MISS):
            settings.problems.append(f"The variable {variable} is not a setting; did you mean {meant}?")
    return settings


def _variable_name(setting: str) -> str:
    return f"KILN_{setting.upper()}"


def _variable(environment: Mapping[str, str], name: str) -> str:
    """Windows' `set` keeps quotes and trailing spaces in the value."""
    value = environment.get(name, "").strip()
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" else value


def _read_file(path: Path, problems: list[str]) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        problems.extend(
            f'{path}: "{name}" is set twice; the last counts.' for name in dict(pairs) if names.count(name) > 1
        )
        return dict(pairs)

    try:
        # Given bytes, json detects UTF-16 and skips a byte order mark.
        content = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            return {}
        problems.append(f"{path} was not used: {describe_json_error(error)}")
        return {}
    except UnicodeDecodeError:
        problems.append(f"{path} was not used: save it as UTF-8.")
        return {}
    except (OSError, ValueError, RecursionError) as error:
        problems.append(f"{path} could not be read: {getattr(error, 'strerror', None) or error}.")
        return {}
    if not isinstance(content, dict):
        problems.append(f'{path} was not used: it must hold one object, such as {{"cache_gb": 20}}.')
        return {}
    if (version := content.pop("version", SETTINGS_FORMAT)) != SETTINGS_FORMAT:
        problems.append(f"{path} has version {json.dumps(version)}, and was read as version {SETTINGS_FORMAT}.")
    return content


def _apply(settings: Settings, name: str, value: Any, origin: str, base: Path) -> None:
    if name not in _READERS:
        settings.problems.append(f'{origin}: "{name}" is not a setting; did you mean "{nearest(name, _READERS)}"?')
    elif value is not None:
        try:
            read = _READERS[name](value)
        except ValueError as error:
            settings.problems.append(f"{origin}: {name} = {json.dumps(value, ensure_ascii=False)} {error}")
        else:
            setattr(settings, name, (base / read).absolute() if isinstance(read, Path) else read)
            settings.origins[name] = origin
