"""What an artifact depends on, as named parts, so that a miss can say which part changed."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from .records import short_digest

DIGEST_LENGTH = 16


class Key:
    """Immutable. The order of the parts does not matter."""

    def __init__(self, parts: Mapping[str, str]) -> None:
        for name, value in parts.items():
            if not isinstance(name, str) or not isinstance(value, str):
                raise TypeError(f"Key parts are text, but {name!r} is {value!r}.")
        self._parts = dict(parts)
        self._digest = short_digest(self._parts, DIGEST_LENGTH)

    @property
    def parts(self) -> Mapping[str, str]:
        return MappingProxyType(self._parts)

    @property
    def digest(self) -> str:
        return self._digest

    def differences(self, other: Key) -> dict[str, tuple[str | None, str | None]]:
        """Each part that differs, as (the other's value, this key's value). None stands for an absent part."""
        pairs = {name: (other.parts.get(name), self._parts.get(name)) for name in {**self._parts, **other.parts}}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._parts == other._parts

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Key({self._parts!r})"
