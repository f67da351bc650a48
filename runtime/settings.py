"""The owner's settings, from `settings.json` and the environment. A bad one is reported and left at its default."""

import difflib
import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, ValidationError, confloat

from .. import backends
from .json_errors import describe_json_error

SETTINGS_FORMAT = 1
FILE_NAME = "settings.json"
FILE_VARIABLE = "KILN_SETTINGS"
DEFAULT = "default"
_NEAR_MISS = 0.85


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text that is not empty.")
    if not value.isprintable():
        raise ValueError(r'holds a control character. In JSON, write "C:\\temp" or "C:/temp".')
    return value


def _folder(value: Any) -> str:
    try:
        os.fsencode(_text(value))
    except UnicodeEncodeError as error:
        raise ValueError(f"cannot be a path in this locale ({error.encoding}). Set PYTHONUTF8=1.") from error
    return os.path.expanduser(str(value))


def _backend(name: str) -> str:
    if name not in backends.NAMES:
        raise ValueError(f'names the unknown backend "{name}"; did you mean "{nearest(name, backends.NAMES)}"?')
    return name


def _from_text(parse: Callable[[str], Any]) -> BeforeValidator:
    """A variable holds only text. What does not parse stays text, and is then refused for its type."""

    def read(value: Any) -> Any:
        try:
            return parse(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            return value

    return BeforeValidator(read)


_Mode = Literal["on", "off", "cache-only"]
_Text = Annotated[str, BeforeValidator(_text)]
_Folder = Annotated[Path, BeforeValidator(_folder)]
_Backend = Annotated[str, AfterValidator(_backend)]


@dataclass
class Settings:
    """`load_settings` checks the owner's values against these annotations, and numbers against `least`."""

    mode: _Mode = "on"
    cache_dir: _Folder | None = None
    cache_gb: float = field(default=10.0, metadata={"least": 0.001})
    temp_dir: _Folder | None = None
    timeout_s: float | None = field(default=None, metadata={"least": 1})
    memory_gb: float | None = field(default=None, metadata={"least": 0.1})
    stall_s: float = field(default=120.0, metadata={"least": 1})
    turn_after_s: float = field(default=60.0, metadata={"least": 0})
    flags: Annotated[dict[_Backend, list[_Text]], _from_text(json.loads)] = field(default_factory=dict)
    recipe: Annotated[dict[_Backend, _Text], _from_text(json.loads)] = field(default_factory=dict)
    target: _Text | None = None

    origins: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def in_force(self) -> dict[str, tuple[Any, str]]:
        """Each setting's value and where it came from."""
        return {name: (getattr(self, name), self.origins.get(name, DEFAULT)) for name in _FIELDS}


_FIELDS = {entry.name: entry for entry in fields(Settings) if entry.name not in ("origins", "problems")}


def shown(value: Any) -> str:
    if value is None or value == {}:
        return "not set"
    return f"{value:g}" if isinstance(value, float) else json.dumps(value) if isinstance(value, dict) else str(value)


def nearest(word: object, valid: Collection[str]) -> str:
    return difflib.get_close_matches(str(word).lower(), valid, n=1, cutoff=0)[0]


def load_settings(home: Path | None, environment: Mapping[str, str] = os.environ) -> Settings:
    """`home` is Kiln's folder in ComfyUI's user directory. The environment wins over the file."""
    settings = Settings()
    named = _variable(environment, FILE_VARIABLE)
    path = Path(os.path.expanduser(named)).absolute() if named else home and home / FILE_NAME
    if path and (named or os.path.lexists(path)):
        for name, value in _read_file(path, settings.problems).items():
            _apply(settings, name, value, str(path), base=path.parent)
    for name in _FIELDS:
        if value := _variable(environment, variable := _variable_name(name)):
            _apply(settings, name, value, variable, base=Path())
    known = [FILE_VARIABLE, *map(_variable_name, _FIELDS)]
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
    if name not in _FIELDS:
        settings.problems.append(f'{origin}: "{name}" is not a setting; did you mean "{nearest(name, _FIELDS)}"?')
    elif value is not None:
        rule: Any = _FIELDS[name].type
        if (least := _FIELDS[name].metadata.get("least")) is not None:
            rule = Annotated[confloat(ge=least, strict=True, allow_inf_nan=False), _from_text(float)]
        try:
            read = TypeAdapter(rule).validate_python(value)
        except ValidationError as error:
            advice = _advice(error, least)
            settings.problems.append(f"{origin}: {name} = {json.dumps(value, ensure_ascii=False)} {advice}")
        else:
            setattr(settings, name, (base / read).absolute() if isinstance(read, Path) else read)
            settings.origins[name] = origin


def _advice(error: ValidationError, least: float | None) -> str:
    """The first flaw in the owner's terms. Pydantic's own messages speak of Python's types, and suggest nothing."""
    flaw = error.errors()[0]
    value = flaw["input"]
    match flaw["type"]:
        case "literal_error":
            return f'must be one of {", ".join(get_args(_Mode))}; did you mean "{nearest(value, get_args(_Mode))}"?'
        case "greater_than_equal":
            return f"is too small; the nearest valid value is {least:g}."
        case "float_type" | "finite_number":
            return f"must be a plain number, {least:g} or more."
        case "list_type":
            return f"must give a list, such as [{json.dumps(value)}]."
        case "dict_type":
            return f'must be an object by backend, such as {{"{backends.NAMES[0]}": ...}}.'
    return flaw["msg"].removeprefix("Value error, ")
