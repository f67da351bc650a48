"""Turns an exception in the worker into a kind of failure and one line that names the cause."""

import errno
import re
import subprocess
from collections.abc import Iterator

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..watchdog import describe_exit, reports_full_disk

_SIGNS = (
    (
        "memory",
        re.compile(r"out of memory|can(no|')t allocate memory|memory exhausted|out of heap|Killed signal", re.I),
    ),
    ("crash", re.compile(r"internal compiler error: (Segmentation fault|Bus error|Illegal instruction)")),
    ("unavailable", re.compile(r"No working C\+\+ compiler|Compiler: \S+ is not found|Python\.h.*No such file")),
)
_ERROR_LINE = re.compile(r"\berror( [A-Z]+\d+)?:", re.I)
_LONGEST_LINE = 400
_DATA_DEPENDENCE = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)


class MismatchError(Exception):
    """The artifact ran, and its output is not eager's."""


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _lines(error: BaseException) -> list[str]:
    text = str(error)
    if isinstance(error, subprocess.CalledProcessError):
        output = error.output or ""
        text = output.decode(errors="replace") if isinstance(output, bytes) else output
    elif isinstance(error, UnicodeDecodeError):
        text = error.object.decode(errors="replace")
    readable = ("".join(filter(str.isprintable, line)).strip() for line in text.splitlines())
    return [line for line in readable if line]


def depends_on_data(error: Exception) -> bool:
    """Whether a trace failed because the block looks at its tensors' values, which holds on every machine."""
    return any(isinstance(cause, _DATA_DEPENDENCE) for cause in _chain(error))


def describe(error: Exception) -> dict[str, str]:
    kind, detail = _classify(list(_chain(error)))
    return {"kind": kind, "detail": detail[:_LONGEST_LINE]}


def _classify(chain: list[BaseException]) -> tuple[str, str]:
    if isinstance(chain[0], MismatchError):
        return "mismatch", str(chain[0])
    for cause in chain:
        # The status comes first: what a dying compiler prints is often garbage.
        if isinstance(cause, subprocess.CalledProcessError) and (status := describe_exit(cause.returncode)):
            return "crash", f"the compiler died: {status}"
        if isinstance(cause, (MemoryError, torch.OutOfMemoryError)):
            return "memory", "the build ran out of memory"
        if isinstance(cause, OSError) and cause.errno == errno.ENOSPC:
            return "disk", "the disk is full"
    lines = [line for cause in chain for line in _lines(cause)]
    for line in filter(reports_full_disk, lines):
        return "disk", line
    for kind, sign in _SIGNS:
        for line in filter(sign.search, lines):
            return kind, line
    for line in filter(_ERROR_LINE.search, lines):
        return "compiler", line
    return "compiler", f"{type(chain[0]).__name__}: {lines[0] if lines else 'no message'}"
