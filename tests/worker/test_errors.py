import errno
import subprocess

import pytest

from comfyui_kiln.worker.errors import describe

pytestmark = pytest.mark.torch_internals

GARBAGE = b"#0 0x7ff\xff\xfeE#1x c0x0e7pftfi\x00on error: unknown option -frelated\n"


def raised_from(cause):
    error = RuntimeError("C++ compile error")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize("status", [0xC0000005, 0xC0000005 - 2**32])
def test_an_access_violation_is_named_whatever_the_compiler_printed(status):
    described = describe(raised_from(subprocess.CalledProcessError(status, "cl", GARBAGE)))
    assert described == {"kind": "crash", "detail": "the compiler died: access violation (0xC0000005)"}


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (
            raised_from(subprocess.CalledProcessError(2, "cl", b"\xe4\xfc k.cpp(3): error C2065: 'x'")),
            "compiler",
            "C2065",
        ),
        (
            raised_from(subprocess.CalledProcessError(1, "g++", b"g++: Killed signal terminated cc1plus")),
            "memory",
            "Killed",
        ),
        (raised_from(OSError(errno.ENOSPC, "full")), "disk", "full"),
        (MemoryError(), "memory", "memory"),
        (KeyError(), "compiler", "KeyError"),
    ],
)
def test_kinds_are_told_apart(error, kind, words):
    described = describe(error)
    assert described["kind"] == kind
    assert words in described["detail"]
