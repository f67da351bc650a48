"""What a Python program does to be supervised well."""

import io
import sys

from .stacks import enable_stack_dumps


def prepare_for_supervision() -> None:
    """Call first thing in a Python child."""
    enable_stack_dumps()
    # The log is read as UTF-8, also after a crash. An isolated Python, as in ComfyUI's portable build, ignores the
    # variables that would ask for that.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    if sys.platform == "win32":
        import msvcrt

        # Children inherit this. Otherwise a compiler that lacks a DLL would wait behind a dialog box.
        msvcrt.SetErrorMode(msvcrt.GetErrorMode() | msvcrt.SEM_FAILCRITICALERRORS)
