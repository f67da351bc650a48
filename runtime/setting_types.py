"""The kinds of value that a setting takes, read as people type them. Each error's text follows the setting's name."""

import difflib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from .. import backends

_LONGEST_TEXT = 4096
_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "enabled"), "on"),
    **dict.fromkeys(("0", "false", "no", "disabled"), "off"),
}
_QUOTES = ('""', "''", "“”", "‘’", "„“")
# Windows puts these marks of writing direction around a path that is copied from a file's properties.
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\ufeff]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_VARIABLE = re.compile(r"%([a-z_][\w()]*)%|\$\{(?:env:)?(\w+)\}|\$(?:env:)?([a-z_]\w*)", re.IGNORECASE | re.ASCII)


def nearest(word: object, valid: Collection[str]) -> str:
    return difflib.get_close_matches(str(word)[:100].lower(), valid, n=1, cutoff=0)[0]


def unquoted(text: str) -> str:
    """Windows' `set` keeps quotes and trailing spaces in a value, and Explorer's "Copy as path" adds quotes."""
    text = _INVISIBLE.sub("", text).strip()
    return text[1:-1].strip() if text[:1] + text[1:][-1:] in _QUOTES else text


def meant_path(typed: str, environment: Mapping[str, str]) -> Path:
    """With `~` and the variables of sh, cmd and PowerShell filled in. Raises ValueError."""

    def fill(match: re.Match[str]) -> str:
        name = next(filter(None, match.groups()))
        # PowerShell knows $HOME, though Windows has no such variable.
        if not (value := environment.get(name) or (name == "HOME" and os.path.expanduser("~"))):
            raise ValueError(f"uses {match[0]}, which is not set.")
        return value

    text = _text(unquoted(typed))
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise ValueError(f"cannot be a path in this locale ({error.encoding}). Set PYTHONUTF8=1.") from error
    # A folder may really have such a name.
    if not (os.path.isabs(text) and os.path.exists(text)):
        text = os.path.expanduser(_VARIABLE.sub(fill, text))
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", text):
        raise ValueError("is a path of Windows, which this system is not.")
    return Path(text)


def one_of(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda value: _choice(value, choices))


def from_text(parse: Callable[[str], Any]) -> BeforeValidator:
    """A variable holds only text. What does not parse stays text, and is then refused for its type."""

    def read(value: Any) -> Any:
        try:
            return parse(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            return value

    return BeforeValidator(read)


def _choice(value: Any, choices: Collection[str], subject: str = "") -> str:
    word = unquoted(str(value)).lower().replace("_", "-").replace(" ", "-")
    for choice in choices:
        if choice.replace("_", "-") in (word, _SWITCH_WORDS.get(word)):
            return choice
    raise ValueError(f'{subject}must be one of {", ".join(choices)}; did you mean "{nearest(word, choices)}"?')


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text that is not empty.")
    if len(value) > _LONGEST_TEXT:
        raise ValueError(f"is longer than the limit of {_LONGEST_TEXT} characters.")
    if _CONTROL.search(value):
        raise ValueError(r'holds a control character. In JSON, write "C:\\temp" or "C:/temp".')
    return value.strip()


def _folder(value: Any, info: ValidationInfo) -> Path:
    """The context is the environment."""
    return meant_path(_text(value), info.context or {})


def _known_recipes(chosen: dict[str, str]) -> dict[str, str]:
    return {name: _choice(recipe, backends.recipe_names(name), f"for {name} ") for name, recipe in chosen.items()}


Text = Annotated[str, BeforeValidator(_text)]
Word = Annotated[Text, AfterValidator(str.lower)]
Folder = Annotated[Path, BeforeValidator(_folder)]
_Backend = Annotated[str, BeforeValidator(lambda name: _choice(name, backends.NAMES, "has a backend that "))]
Flags = Annotated[dict[_Backend, list[Text]], from_text(json.loads)]
Recipes = Annotated[dict[_Backend, Text], from_text(json.loads), AfterValidator(_known_recipes)]
