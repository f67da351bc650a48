"""Ways to make a failing case smaller. Each keeps only changes under which `fails` was seen to hold."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_OPENING, _CLOSING = "({[", ")}]"
_GIST_WORDS = 6


def fewest(items: Sequence[Item], fails: Callable[[list[Item]], bool]) -> list[Item]:
    """A subset from which no single item can be taken. Large pieces are tried first."""
    kept = list(items)
    piece = len(kept)
    while piece:
        before, start = len(kept), 0
        while start < len(kept):
            rest = kept[:start] + kept[start + piece :]
            if fails(rest):
                kept = rest
            else:
                start += piece
        if piece > 1 or len(kept) == before:
            piece = (piece + 1) // 2 if piece > 1 else 0
    return kept


def shortest_range(count: int, fails: Callable[[int, int], bool]) -> tuple[int, int]:
    """The earliest end at which [0, count) still fails, and then the latest start."""
    low, stop = 1, count
    while low < stop:
        middle = (low + stop) // 2
        low, stop = (low, middle) if fails(0, middle) else (middle + 1, stop)
    start, high = 0, stop - 1
    while start < high:
        middle = (start + high + 1) // 2
        start, high = (middle, high) if fails(middle, stop) else (start, middle - 1)
    return start, stop


def gist(message: str) -> list[str]:
    """The first words of a compiler's error, without the places, names, sizes and types that shrinking changes."""
    text = message.rpartition("error:")[2]
    words = re.sub(r"""'[^']*'|"[^"]*"|`[^`]*`|\S*[\d<>@%/\\]\S*""", " ", text).split()
    return words[:_GIST_WORDS]


class Pipeline:
    """A flag such as `--x-pipeline=builtin.module(util.func(a, b{c=1}), d)`, whose passes can be left out."""

    def __init__(self, flag: str) -> None:
        self._name, _, self._text = flag.partition("=")
        self.passes = list(self._passes(self._text)) if "pipeline" in self._name else []

    def with_only(self, positions: Sequence[int]) -> str:
        keep = (position in positions for position in range(len(self.passes)))
        return f"{self._name}={self._filtered(self._text, keep)}"

    def _passes(self, text: str) -> Iterator[str]:
        for part in _split(text):
            yield from self._passes(nested[1]) if (nested := _nested(part)) else [part]

    def _filtered(self, text: str, keep: Iterator[bool]) -> str:
        parts = []
        for part in _split(text):
            if not (nested := _nested(part)):
                parts += [part] * next(keep)
            elif inner := self._filtered(nested[1], keep):
                parts.append(f"{nested[0]}({inner})")
        return ",".join(parts)


def _split(text: str) -> list[str]:
    """At the commas outside all brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in _OPENING) - (character in _CLOSING)
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def _nested(part: str) -> tuple[str, str] | None:
    anchor, bracket, rest = part.partition("(")
    return (anchor, rest[:-1]) if bracket and "{" not in anchor and rest.endswith(")") else None
