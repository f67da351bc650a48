"""Reads a JSON file that a person has edited, and has words for what is wrong with it."""

import json
import os
from pathlib import Path
from typing import Any

_MB = 1 << 20
_DEEPEST = 100


class JsonFileError(ValueError):
    """The text follows the file's name and a colon."""


def read_json(path: Path, most_mb: int, **hooks: Any) -> Any:
    """`hooks` are those of `json.loads`. What it returns is shallow enough to copy and to write again."""
    too_deep = f"it is nested more than {_DEEPEST} levels deep."
    data = _read_bytes(path, most_mb)
    try:
        # Given bytes, json detects UTF-16 and skips a byte order mark.
        content = json.loads(data, **hooks)
    except json.JSONDecodeError as error:
        raise JsonFileError(_describe_syntax(error)) from error
    except UnicodeDecodeError as error:
        if data.startswith(b"\x89PNG"):
            raise JsonFileError("it is a picture.") from error
        line = error.object.count(b"\n", 0, error.start) + 1
        raise JsonFileError(f"line {line} is not in UTF-8. Open the file and save it as UTF-8.") from error
    except RecursionError as error:
        raise JsonFileError(too_deep) from error
    except ValueError as error:
        raise JsonFileError("it holds a number with thousands of digits.") from error
    if _is_too_deep(content):
        raise JsonFileError(too_deep)
    return content


def _read_bytes(path: Path, most_mb: int) -> bytes:
    limit = most_mb * _MB
    try:
        with path.open("rb") as file:
            # A pipe has no size to ask for.
            if os.fstat(file.fileno()).st_size <= limit and len(data := file.read(limit + 1)) <= limit:
                return data
    except OSError as error:
        raise JsonFileError(f"it cannot be read ({error.strerror}).") from error
    raise JsonFileError(f"it is larger than the limit of {most_mb} MB.")


def _is_too_deep(content: Any) -> bool:
    level = [content]
    for _ in range(_DEEPEST):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, (dict, list)))
        level = [item for group in groups for item in group if isinstance(item, (dict, list))]
    return bool(level)


def _describe_syntax(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "it is empty."
    hint = ""
    if "escape" in error.msg:
        hint = r' Write a path as "C:\\temp" or "C:/temp".'
    elif rest.startswith(("//", "/*", "#")):
        hint = " JSON allows no comments."
    elif before.endswith(",") and rest.startswith(("}", "]")):
        hint = " JSON allows no comma after the last item."
    elif rest.startswith(("'", "“", "”")):
        hint = ' JSON needs plain double quotes (").'
    elif rest.startswith("```"):
        hint = " Remove the lines of backticks around it."
    return f"line {error.lineno}, column {error.colno}: {error.msg}.{hint}"
