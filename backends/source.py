"""Stands in for a version number of the code that shapes artifacts, which someone would forget to raise."""

import ast
import functools
import hashlib
import io
import re
import tokenize
from collections.abc import Iterable
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_SHARED_FOLDERS = ("worker", "contract", "backends/ops")
_SHAPE_NOTHING = (
    "backends/inductor/toolchain.py",
    "backends/inductor/triton_release.py",
    "worker/errors.py",
    "worker/rehearsal.py",
    "worker/timing.py",
)
"""These find tools, word advice, or run an artifact that is already built."""
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


@functools.cache
def _sources() -> dict[str, str]:
    """Read once, so that they stay those of the running process when the checkout is updated under it."""
    paths = [path for folder in ("worker", "contract", "backends") for path in (_ROOT / folder).rglob("*")]
    found = {path.relative_to(_ROOT).as_posix(): path for path in paths if path.suffix in (".py", ".h", ".cpp")}
    return {name: found[name].read_text(encoding="utf-8") for name in sorted(found)}


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def checkout_digest() -> str:
    """Equal in a server and its worker, unless Kiln was updated after the server's first call of this."""
    return _digest(_sources().values())


@functools.cache
def source_digest(backend: str) -> str:
    """Of this backend's code and of what all backends share, without comments and docstrings."""

    def shapes_artifacts(name: str) -> bool:
        is_shared_or_own = name.startswith((*_SHARED_FOLDERS, f"backends/{backend}/")) or name.count("/") == 1
        return is_shared_or_own and name not in _SHAPE_NOTHING

    return _digest(_code_only(name, text) for name, text in _sources().items() if shapes_artifacts(name))


@functools.cache
def _code_only(name: str, text: str) -> str:
    """Lines are cut from the text, since a dump of the syntax tree differs between Python's versions."""
    lines = _python_lines(text) if name.endswith(".py") else _STRING_OR_COMMENT.sub(r"\1", text).split("\n")
    return "\n".join(filter(None, map(str.rstrip, lines)))


def _python_lines(text: str) -> list[str]:
    lines = text.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column]
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            for row in range(node.lineno - 1, node.end_lineno or 0):
                lines[row] = ""
    return lines
