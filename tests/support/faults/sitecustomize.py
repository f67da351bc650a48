"""On PYTHONPATH, makes a worker die where the file that KILN_TEST_FAULT names says."""

import ctypes
import os
import sys
from pathlib import Path


def _on_event(event, arguments):
    if event == "import":
        fault = Path(os.environ["KILN_TEST_FAULT"]).read_text() if arguments[0] in _MODULES.values() else ""
        if _MODULES.get(fault) == arguments[0]:
            if fault == "broken":
                raise ImportError("DLL load failed while importing _C")
            ctypes.string_at(0)


_MODULES = {"importer": "iree.compiler.extras.fx_importer", "broken": "torch"}

if "--worker" in sys.orig_argv:
    sys.addaudithook(_on_event)
