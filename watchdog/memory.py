"""How much memory a new process could really have."""

import psutil

from . import cgroup


def available_memory() -> int:
    """Bytes that can be allocated without swapping and without passing a container's limit."""
    on_host = int(psutil.virtual_memory().available)
    in_group = cgroup.headroom()
    return on_host if in_group is None else min(on_host, in_group)
