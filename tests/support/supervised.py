"""Short ways to the watchdog, for tests that need no warm child."""

from comfyui_kiln.watchdog import Child
from comfyui_kiln.watchdog.log import Log


def run(command, *, limits, cancelled=None, on_usage=None, **launch):
    with Child(command, **launch) as child:
        return child.watch(limits, cancelled=cancelled, on_usage=on_usage)


def read_log(path):
    return Log(path).text()
