"""Stands where CXX points. It is the real compiler, unless the file that KILN_TEST_FAULT names holds a fault."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

control = Path(os.environ["KILN_TEST_FAULT"])
fault = control.read_text() if any(argument.endswith((".cpp", ".h")) for argument in sys.argv) else ""

if fault == "spin":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    idle = [sys.executable, "-c", "import time; time.sleep(3600)"]
    helpers = [subprocess.Popen(idle, start_new_session=True).pid for _ in range(2)]
    with control.with_name("spinning").open("a") as pids:
        print(os.getpid(), *helpers, file=pids)
    while True:
        pass
elif fault == "stall":
    time.sleep(3600)
elif fault == "crash":
    sys.stderr.buffer.write(b"#0 0x7ff\xff\xfeE#1x c0x0e7pftfi\x00on \xc3\x28 error: unknown option -frelated\n" * 50)
    sys.stderr.flush()
    os.kill(os.getpid(), signal.SIGSEGV)
elif fault == "refuse":
    sys.exit("kernel.cpp:3:1: error: this compiler refuses")
elif fault == "disk":
    sys.exit("fatal error: error writing to kernel.s: No space left on device")
os.execvp("g++", ["g++", *sys.argv[1:]])
