"""Marks for tests that a system cannot run."""

import ctypes
import sys

import pytest

UNDER_WINE = sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")

windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows, or `scripts/test.py --windows`")


def not_under_wine(lack):
    return pytest.mark.skipif(UNDER_WINE, reason=f"Wine {lack}")


needs_cpu_times = not_under_wine("shows no CPU time of a job or of another process")
