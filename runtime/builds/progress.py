"""The text that a compile node shows while its regions are built."""

from ...watchdog import Usage
from ..artifacts.cache import GB
from .request import BuildRequest

_WORTH_MENTIONING_S = 5


def progress_text(request: BuildRequest, deadline_s: float, usage: Usage) -> str:
    job = request.job
    lines = [
        f"Compiling {request.position}: {job.region} with {job.backend}",
        f"{job.stage}, {usage.elapsed_s:.0f} s of at most {deadline_s:.0f} s, {usage.memory_bytes / GB:.1f} GB",
    ]
    # What tells a slow build from a stuck one.
    if usage.silent_s >= _WORTH_MENTIONING_S:
        activity = f"{usage.busiest} is busy" if usage.busiest else "no process is busy"
        lines.append(f"No output for {usage.silent_s:.0f} s; {activity}")
    return "\n".join(lines)


def waiting_text(request: BuildRequest) -> str:
    return f"Waiting at {request.position}: {request.job.region} with {request.job.backend}\n{request.job.waiting}"
