"""Says whether earlier comparisons with eager vouch for an artifact at a call's sizes, in this process or another."""

import math
from dataclasses import dataclass, replace

from ...contract import digest
from ...store import Entry
from .. import host
from .history import History

TRUST_FORMAT = 1
Shapes = tuple[tuple[int, ...], ...]

_SIZES_REMEMBERED = 64
_FARTHEST = 4
"""A comparison vouches for inputs with up to this many times more, or fewer, elements."""
_ROWS_OF_OTHER_CODE = (4, 255)
"""Above each, the CPU's matrix kernels take another method."""


@dataclass(frozen=True)
class Verification:
    """What a comparison with eager found. For sizes that were not compared, the figures are scaled estimates."""

    error: float | None
    """None if these very sizes have not been compared."""
    eager_s: float
    flops: int


class Trust:
    """The comparisons that one artifact has passed. They hold only in the surroundings in which they were made."""

    def __init__(self, entry: Entry, history: History) -> None:
        self._entry, self._history = entry, history
        self._passed: dict[Shapes, Verification] = {}
        self._conditions: tuple[host.Surroundings, str] | None = None

    def recall(self, shapes: Shapes, surroundings: host.Surroundings, *, at_any_size: bool) -> Verification | None:
        """None if the artifact must be compared before it serves these shapes."""
        passed = self._passed_in(surroundings)
        if shapes in passed:
            return passed[shapes]
        vouching = [other for other in passed if at_any_size or _vouches_for(other, shapes)]
        if not vouching:
            return None
        nearest = min(vouching, key=lambda other: abs(math.log(_elements(shapes) / _elements(other))))
        known, scale = passed[nearest], _elements(shapes) / _elements(nearest)
        return replace(known, error=None, eager_s=known.eager_s * scale, flops=round(known.flops * scale))

    def remember(self, shapes: Shapes, surroundings: host.Surroundings, verification: Verification) -> None:
        passed = self._passed_in(surroundings)
        is_new, passed[shapes] = shapes not in passed, verification
        if len(passed) > _SIZES_REMEMBERED:
            del passed[next(iter(passed))]
        # Another start could not tell whether a pack's function of the same name still does the same.
        if is_new and not surroundings:
            sizes = [[each, found.error, found.eager_s, found.flops] for each, found in passed.items()]
            self._history.note_trust(self._entry, {"format": TRUST_FORMAT, "server": _server(), "sizes": sizes})

    def forget(self) -> None:
        self._passed.clear()

    def _passed_in(self, surroundings: host.Surroundings) -> dict[Shapes, Verification]:
        if self._conditions != (conditions := (surroundings, _server())):
            self._conditions, self._passed = conditions, {}
            note = {} if surroundings else self._history.trust(self._entry) or {}
            if (note.get("format"), note.get("server")) == (TRUST_FORMAT, conditions[1]):
                self._passed = {tuple(map(tuple, shapes)): Verification(*found) for shapes, *found in note["sizes"]}
        return self._passed


def _server() -> str:
    """Names what decides eager's result, and is in neither the artifact's key nor its guards."""
    attention = getattr(host.attention_function(), "__name__", "")
    return digest([host.version(), attention, repr(host.arithmetic_settings())])


def _vouches_for(compared: Shapes, shapes: Shapes) -> bool:
    return all(
        _code_taken(one) == _code_taken(other)
        and max(counts := (math.prod(one), math.prod(other))) <= _FARTHEST * min(counts)
        for one, other in zip(compared, shapes, strict=True)
    )


def _code_taken(shape: tuple[int, ...]) -> list[bool]:
    """Models and compilers both branch on a size of 1."""
    rows = math.prod(shape) // max(1, shape[1] if len(shape) > 3 else math.prod(shape[-1:]))
    return [*(size == 1 for size in shape), *(rows > limit for limit in _ROWS_OF_OTHER_CODE)]


def _elements(shapes: Shapes) -> int:
    return max(1, sum(map(math.prod, shapes)))
