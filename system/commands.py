"""Commands that are printed for people to paste: for the Python that is running, and whichever shell they have."""

import re
import shlex
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder

_BARE = re.compile(r"[\w.:/\\=+*~-]+")
# Within double quotes, PowerShell reads the first two and cmd the next two. The rest end the quotes.
_READ_IN_QUOTES = re.compile(r'[$`%^"“”„]')
_CMD_OPERATOR = re.compile(r"[&|<>]")


def command_line(*words: object) -> str:
    texts = list(map(str, words))
    return _for_windows(texts) if sys.platform == "win32" else shlex.join(texts)


def python_command(*arguments: object) -> str:
    return command_line(sys.executable, *(["-s"] if sys.flags.no_user_site else []), *arguments)


def pip_install(*arguments: str) -> str:
    """Write a requirement such as "name >= 2" with spaces, as PowerShell passes on only those words in quotes."""
    # The environments that uv makes have no pip. Asking all of Python's finders would switch off setuptools' distutils.
    if PathFinder.find_spec("pip") is None:
        return command_line("uv", "pip", "install", "--python", sys.executable, *arguments)
    return python_command("-m", "pip", "install", *arguments)


def _for_windows(words: Sequence[str]) -> str:
    """One line for both cmd and PowerShell, unless a word rules that out."""
    is_program_quoted = not _BARE.fullmatch(words[0])
    loses_quotes = is_program_quoted and any(" " not in word and _CMD_OPERATOR.search(word) for word in words)
    if loses_quotes or any(map(_READ_IN_QUOTES.search, words)):
        literals = ("'" + re.sub("(['‘’‚‛])", r"\1\1", word) + "'" for word in words)
        return f"& {' '.join(literals)} # in PowerShell"
    line = " ".join(word if _BARE.fullmatch(word) else f'"{word}"' for word in words)
    # PowerShell would take a program in quotes for mere text, and cmd does not know its `&`.
    return f"cmd /c call {line}" if is_program_quoted else line
