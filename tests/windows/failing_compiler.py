"""Runs in place of iree-compile while the file `fault` beside it names one."""

import faulthandler
import os
import subprocess
import sys
import time
from pathlib import Path

FAULT = Path(__file__).with_name("fault")


def install():
    start = subprocess.Popen.__init__

    def start_failing(process, args, *others, **options):
        if isinstance(args, list) and Path(args[0]).stem == "iree-compile" and "-o" in args and FAULT.read_text():
            args = [sys.executable, __file__]
        start(process, args, *others, **options)

    subprocess.Popen.__init__ = start_failing


if __name__ == "__main__":
    if FAULT.read_text() == "crash":
        faulthandler._raise_exception(faulthandler._EXCEPTION_ACCESS_VIOLATION)
    detached = subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3600)"], creationflags=detached)
    with FAULT.with_name("hanging").open("a") as pids:
        print(os.getpid(), helper.pid, file=pids)
    time.sleep(3600)
