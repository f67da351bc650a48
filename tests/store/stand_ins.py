"""Faults that a process brings on itself."""

import ctypes
import io
import itertools
import os
import sys

import psutil

from comfyui_kiln.store import identity

# A kill before one of these leaves the same files as a kill before the next call that writes.
_READING_CALLS = {"fileno", "fspath", "getpid", "listdir", "lstat", "read", "readlink", "stat", "tell", "urandom"}


def move_to(place):
    """Take on the identity of a process "here", in another "container" on this kernel, or on another "host"."""
    if place != "here":
        identity._installation = lambda: [place, str(os.getpid())]
        identity.machine_id.cache_clear()
    if place == "host":
        identity._read = lambda path: f"{path} of {os.getpid()}"


def die_at_step(step):
    """Be killed just before this thread's call number `step` to the operating system or to a file."""
    steps, this_process = itertools.count(), psutil.Process()

    def count(frame, event, function):
        if event == "c_call" and _touches_the_system(function) and next(steps) == step:
            this_process.kill()

    sys.setprofile(count)


def _touches_the_system(function):
    is_system_call = function is open or function.__module__ == os.name or isinstance(function.__self__, io.IOBase)
    return is_system_call and function.__name__ not in _READING_CALLS


def obey_permissions():
    """Root passes every permission check until it gives up its capabilities."""
    if sys.platform == "linux":
        version_3 = 0x20080522
        assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()) == 0
