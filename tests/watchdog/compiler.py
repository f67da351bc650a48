"""A compiler that misbehaves on request: compiler.py FOLDER STEP..., where a step is `name` or `name=argument`."""

import faulthandler
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from support.pack import import_pack

FOLDER = Path(sys.argv[1])
# Should a test fail to end this program, it still ends.
LIFETIME_S = 120
held = []


def start(*steps, **options):
    return subprocess.Popen([sys.executable, __file__, str(FOLDER), *steps], **options)


def mark(name):
    (FOLDER / name).touch()


def await_mark(name):
    deadline = time.monotonic() + LIFETIME_S
    while not (FOLDER / name).exists() and time.monotonic() < deadline:
        time.sleep(0.01)


def say(text):
    os.write(1, text.encode() + b"\n")


def say_hex(digits):
    os.write(2, bytes.fromhex(digits))


def sleep(seconds=LIFETIME_S):
    time.sleep(float(seconds))


def spin(seconds=LIFETIME_S):
    deadline = time.monotonic() + float(seconds)
    while time.monotonic() < deadline:
        pass


def hold_the_gil():
    mark("ready")
    sum(range(10**10))


def chatter():
    for _ in range(LIFETIME_S * 20):
        say("still here")
        time.sleep(0.05)


def flood(megabytes):
    for _ in range(int(megabytes) * 16):
        os.write(1, (b"x" * 63 + b"\n") * 1024)


def allocate(megabytes):
    held.append(b"\x01" * (int(megabytes) * 2**20))


def segfault():
    faulthandler._sigsegv()


def read_null():
    faulthandler._read_null()


def print_text(text):
    print(text)


def fill_disk(path):
    with open(path, "wb") as file:
        for _ in range(1024):
            file.write(bytes(65536))


def fill_disk_silently(path):
    try:
        fill_disk(path)
    except OSError:
        os._exit(1)


def ignore_signals():
    for number in signal.valid_signals() - {getattr(signal, "SIGCHLD", None)}:
        if number not in (getattr(signal, "SIGKILL", None), getattr(signal, "SIGSTOP", None)):
            signal.signal(number, signal.SIG_IGN)


def enrol():
    import_pack()
    from comfyui_kiln.watchdog import prepare_for_supervision

    prepare_for_supervision()


def helper(steps):
    start(*steps.split(","))


def fork_sleepers(count):
    for _ in range(int(count)):
        if os.fork() == 0:
            sleep()
            os._exit(0)


def keep_forking():
    """Each generation starts the next in a new session and exits, so the process to kill is never the same."""
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        if os.fork():
            os._exit(0)
        os.setsid()
        mark("forking")
        time.sleep(0.002)


def daemon(name):
    start("ignore_signals", f"mark={name}", "sleep", start_new_session=True)


def daemon_without_environment(name):
    needed = {key: value for key, value in os.environ.items() if key.upper() in ("PYTHONPATH", "SYSTEMROOT")}
    start("ignore_signals", f"mark={name}", "sleep", start_new_session=True, env=needed)


def family():
    """Three descendants: a child, a child in its own session, and an orphan in its own session."""
    helper("ignore_signals,mark=child,sleep")
    daemon("session")
    start("daemon=orphan").wait()
    for name in ("child", "session", "orphan"):
        await_mark(name)


def emit(name):
    """Write an artifact slowly, so that a kill can leave half of it."""
    import_pack()
    from store.samples import files_of, write_files

    files = files_of(name)
    write_files(Path("out"), {path: content[:100] for path, content in files.items()})
    time.sleep(0.05)
    write_files(Path("out"), files)


def exit_with(code):
    os._exit(int(code))


def abort():
    os.abort()


if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for step in sys.argv[2:]:
        name, separator, argument = step.partition("=")
        globals()[name](*([argument] if separator else []))
