"""Linux control groups, v1 and v2: the memory limits that psutil does not see inside a container."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_OWN_PROC = Path("/proc/self")
# The limit, the usage, and the prefix of the memory.stat rows that include subgroups.
_LAYOUTS = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def headroom(proc: Path = _OWN_PROC) -> int | None:
    """Bytes left under the tightest limit on this process's group or one above it. None without a limit."""
    rooms = []
    for group in _groups(proc):
        for limit_file, usage_file, prefix in _LAYOUTS:
            limit, usage = _read(group / limit_file).strip(), _read(group / usage_file).strip()
            if limit.isdigit() and usage.isdigit():
                # Usage includes the page cache, which a loaded checkpoint fills and the kernel gives back on demand.
                stat = read_counters(group / "memory.stat")
                cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                rooms.append(max(0, int(limit) - max(0, int(usage) - cache)))
    return min(rooms, default=None)


def oom_kills(proc: Path = _OWN_PROC) -> int | None:
    """How many processes of this group the kernel has killed for memory. None if the group does not say."""
    for group in _groups(proc):
        for name in ("memory.events", "memory.oom_control"):
            count = read_counters(group / name).get("oom_kill")
            if count is not None:
                return count
    return None


def read_counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdigit()}


def _groups(proc: Path) -> Iterator[Path]:
    """The folders of this process's memory group and of its visible ancestors, innermost first."""
    memberships = {}
    for line in _read(proc / "cgroup").splitlines():
        controllers, _, member_of = line.partition(":")[2].partition(":")
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(member_of)
        elif "memory" in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(member_of)
    for line in _read(proc / "mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if not filesystem or filesystem[0] not in memberships:
            continue
        if filesystem[0] == "cgroup" and "memory" not in filesystem[-1].split(","):
            continue
        group, mounted_root = memberships[filesystem[0]], _unescape(mount[3])
        # A container can be told the host's name for its group while only that group is mounted.
        visible = group.is_relative_to(mounted_root) and ".." not in group.parts
        inside = group.relative_to(mounted_root) if visible else PurePosixPath()
        for level in (inside, *inside.parents):
            yield Path(_unescape(mount[4]), level)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""
