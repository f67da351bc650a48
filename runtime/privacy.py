"""Takes the user's name and folders out of text that is meant to be pasted or shared."""

import getpass
import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_PACK_ROOT = Path(__file__).resolve().parents[1]


def names_home_folder(content: bytes) -> bool:
    home = Path(os.path.expanduser("~"))
    spellings = (f"{home}{os.sep}", f"{home.as_posix()}/", json.dumps(f"{home}{os.sep}")[1:-1])
    return bool(home.name) and any(os.fsencode(spelling) in content for spelling in spellings)


def scrubbed(text: str, places: Mapping[str, object]) -> str:
    """`text` with each of these folders, and the user's own, replaced by its name in angle brackets."""
    known = {"kiln": _PACK_ROOT, "python": sys.prefix, "base-python": sys.base_prefix, "home": os.path.expanduser("~")}
    spellings = {
        spelling: name
        for name, place in {**known, **places}.items()
        if place and Path(str(place)).name
        for path in (str(place), os.path.realpath(str(place)))
        for spelling in (
            path,
            path.replace("\\", "/"),
            json.dumps(path)[1:-1],
            json.dumps(path, ensure_ascii=False)[1:-1],
        )
    }
    for spelling in sorted(spellings, key=len, reverse=True):
        text = re.sub(re.escape(spelling) + r"(?![\w-])", f"<{spellings[spelling]}>", text, flags=re.IGNORECASE)
    # A process may run under an id that has no name.
    with suppress(OSError, KeyError):
        # Only within a path, as in torchinductor_NAME. Elsewhere it may be an ordinary word.
        in_a_path = rf"""([\\/](?:[^\s"'\\/]*[_.-])?){re.escape(getpass.getuser())}(?![^\W_])"""
        text = re.sub(in_a_path, r"\1<user>", text, flags=re.IGNORECASE)
    return text
