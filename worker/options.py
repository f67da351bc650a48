"""A `transformer_options` that records what a block asks of it.

Blocks copy every entry and read their own position, mostly for patches that are not there. Guarding all of that
would give each block its own artifact. So values start hidden, and only one that the block really uses is revealed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ..contract import Uncompilable
from ..contract.messages import PATCH_TABLES, Guards, presence
from ..contract.values import OPAQUE, Spec, decode, frozen

Path = tuple[str, ...]

_WRITES = "it writes to transformer_options"
_NEVER_WRITTEN = (*PATCH_TABLES, "block")
"""The server's guards find a block's patches by these."""
_SINGLETONS = ("bool", "dtype", "member", "reference")
"""A block may test these with `is`, which a hidden value cannot notice. So asking for one is guarded as a use."""
_POSITIONS = (("block",), ("block_index",))
_USES = (
    "bool len iter contains call eq ne lt le gt ge int float index str format neg abs setitem "
    "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow and rand or ror"
)


class ValueNeeded(BaseException):
    """Not an `Exception`, so that a block's own `except` cannot swallow it."""

    def __init__(self, path: Path) -> None:
        self.path = path


class Hidden:
    """A value that may be passed around, but not looked at."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def _use(self, *_: object, **__: object) -> NoReturn:
        raise ValueNeeded(self._path)

    def __getattr__(self, name: str) -> NoReturn:
        self._use()

    # A block makes its position into a key for the patch tables. The server handles those by position.
    def __getitem__(self, index: object) -> "Hidden":
        return self if self._path in _POSITIONS else self._use()

    def __hash__(self) -> int:
        return hash(self._path) if self._path in _POSITIONS else self._use()

    # `isinstance` falls back to this.
    __class__ = property(_use)


for _name in _USES.split():
    setattr(Hidden, f"__{_name}__", Hidden._use)


class _Listed(str):
    """A name that came from a loop over all options, so the block did not ask for it in particular."""


class Reads:
    """What one trace has asked so far."""

    def __init__(self, described: dict[str, Any], *, may_write: bool) -> None:
        self._described, self._may_write = described, may_write
        self._presence: dict[Path, str] = {}
        self._values: dict[Path, Spec] = {}
        self._keys: dict[Path, list[str]] = {}
        self._looped = False
        self._has_copy = False
        self._is_listed = False
        self._written: dict[str, Any] = {}

    def options(self) -> dict[str, Any]:
        self._written, self._looped, self._has_copy = {}, False, False
        return self._table((), self._described)

    def reveal(self, path: Path) -> None:
        """Show this value to the next attempt, at the price of a guard on it."""
        if path[0] in PATCH_TABLES:
            raise Uncompilable(f"the patch {path[-1]} reaches it")
        if path[0] not in self._described or path in self._values:
            raise Uncompilable(f"it uses {' '.join(path)}, which Kiln cannot pass to compiled code")
        self._values[path] = frozen(self._described[path[0]])
        self._presence[path] = "set"
        if self._values[path] == OPAQUE:
            raise Uncompilable(f"it uses the option {path[0]}, which Kiln cannot pass to compiled code")

    def writes(self, inputs: Sequence[torch.Tensor]) -> list[tuple[str, Spec]]:
        """What the block left in the latest options, for the server to set after each call."""
        return [(name, _written_spec(value, inputs)) for name, value in self._written.items()]

    def guards(self, literals: set[str]) -> Guards:
        """`literals` are the names in the block's code. Once it has copied the options, it may look up any of them."""
        if self._looped or self._is_listed:
            options = self._table((), self._described)
            for name in literals:
                options.get(name)
        return {
            "presence": [(list(path), state) for path, state in sorted(self._presence.items())],
            "values": [(list(path), spec) for path, spec in sorted(self._values.items())],
            "keys": [(list(path), names) for path, names in sorted(self._keys.items())],
            "code": [],
            "sizes": [],
            "attributes": [],
        }

    def _table(self, path: Path, described: dict[str, Any]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for name, spec in described.items():
            here = (*path, name)
            if not path and name in PATCH_TABLES:
                entries[name] = self._table(here, spec)
            elif here in self._values or spec[0] in ("NoneType", *_SINGLETONS):
                entries[name] = decode(spec)
            else:
                entries[name] = Hidden(here)

        def asked(name: object) -> None:
            if not isinstance(name, str):
                listed()
            elif path or not (name in PATCH_TABLES or isinstance(name, _Listed) or name in self._written):
                self._presence[(*path, name)] = presence(entries, name)
                if not path and name in described and described[name][0] in _SINGLETONS:
                    self._values[(name,)] = frozen(described[name])

        def listed() -> None:
            self._keys[path] = sorted(entries)
            # Its values are out in the open now, and the block may pick any that its code names.
            self._is_listed |= not path

        def looped() -> None:
            if path:
                listed()
            else:
                self._looped = True

        def copied() -> None:
            self._has_copy |= not path

        def stored(name: object, value: Any) -> None:
            # An earlier copy would keep the old entry, which is guarded no more.
            is_late = (self._looped or self._has_copy) and name not in self._written
            if path or is_late or not self._may_write or not isinstance(name, str) or name in _NEVER_WRITTEN:
                raise Uncompilable(_WRITES)
            self._written[name] = value

        return _Recording(entries, _Observer(asked, listed, looped, copied, stored), is_copy=False)


def _written_spec(value: Any, inputs: Sequence[torch.Tensor]) -> Spec:
    """Only whole numbers, and of those that vary only the inputs' own sizes."""
    if type(value) in (list, tuple, torch.Size):
        return (type(value).__name__, *(_written_spec(item, inputs) for item in value))
    if type(value) is int:
        return ("int", value)
    if type(value) is torch.SymInt:
        for index, tensor in enumerate(inputs):
            for dimension, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt) and size.node.expr == value.node.expr:
                    return ("dimension", index, dimension)
    raise Uncompilable(_WRITES)


class _Observer(NamedTuple):
    asked: Callable[[object], None]
    listed: Callable[[], None]
    looped: Callable[[], None]
    copied: Callable[[], None]
    stored: Callable[[object, Any], None]


class _Recording(dict[str, Any]):
    def __init__(self, entries: dict[str, Any], observer: _Observer, *, is_copy: bool) -> None:
        super().__init__(entries)
        self._observer, self._is_copy = observer, is_copy

    def __contains__(self, name: object) -> bool:
        self._observer.asked(name)
        return super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        self._observer.asked(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._observer.asked(name)
        return super().get(name, default)

    def __setitem__(self, name: str, value: Any) -> None:
        if not self._is_copy:
            self._observer.stored(name, value)
        super().__setitem__(name, value)

    def __iter__(self) -> Iterator[str]:
        self._observer.looped()
        return map(_Listed, super().__iter__())

    def __len__(self) -> int:
        self._observer.listed()
        return super().__len__()

    def copy(self) -> "_Recording":
        self._observer.copied()
        return _Recording(dict(super().items()), self._observer, is_copy=True)

    def _require_copy(self) -> None:
        if not self._is_copy:
            raise Uncompilable(_WRITES)


def _record(name: str, *, writes: bool) -> None:
    def method(self: _Recording, *args: Any, **kwargs: Any) -> Any:
        if writes:
            self._require_copy()
        self._observer.listed()
        return getattr(dict, name)(self, *args, **kwargs)

    setattr(_Recording, name, method)


for _name in ("keys", "values", "items", "__or__", "__eq__"):
    _record(_name, writes=False)
for _name in ("pop", "popitem", "setdefault", "update", "clear", "__delitem__", "__ior__"):
    _record(_name, writes=True)
