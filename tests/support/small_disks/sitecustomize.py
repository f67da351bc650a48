"""Gives this process, and no other, a small disk of its own in each folder that KILN_TEST_SMALL_DISKS names."""

import ctypes
import os
from pathlib import Path

NEW_USERS, NEW_MOUNTS = 0x10000000, 0x20000

if folders := os.environ.pop("KILN_TEST_SMALL_DISKS", ""):
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    if libc.unshare(NEW_USERS | NEW_MOUNTS):
        os._exit(1)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
    for folder in folders.split(os.pathsep):
        if libc.mount(b"tmpfs", os.fsencode(folder), b"tmpfs", 0, b"size=200m"):
            os._exit(1)
