"""The text that a compile node shows while its regions are built."""

from ...watchdog import Usage
from ..artifacts.cache import GB
from .kinds import TimingRequest
from .request import JobRequest, State

_WORTH_MENTIONING_S = 5
_ABOUT_A_MINUTE_S = 45


def progress_text(request: JobRequest, deadline_s: float, usage: Usage) -> str:
    job = request.job
    lines = [
        f"{job.region} with {job.backend}",
        f"{job.stage}, {usage.elapsed_s:.0f} s of at most {deadline_s:.0f} s, {usage.memory_bytes / GB:.1f} GB",
    ]
    # What tells a slow build from a stuck one.
    if usage.silent_s >= _WORTH_MENTIONING_S:
        activity = f"{usage.busiest} is busy" if usage.busiest else "no process is busy"
        lines.append(f"No output for {usage.silent_s:.0f} s; {activity}")
    return "\n".join(lines)


def waiting_text(request: JobRequest) -> str:
    return f"{request.job.region} waits: {request.job.waiting}"


def latest(request: JobRequest) -> JobRequest:
    """This request, or the one that carries on its work of making the block usable."""
    return latest(request.sequel) if request.sequel and not isinstance(request.sequel, TimingRequest) else request


def standing(request: JobRequest) -> str:
    """Why a call ran uncompiled that lacked what this request is for. It is true at the time of asking."""
    request = latest(request)
    if request.state in (State.CANCELLING, State.CANCELLED):
        return "its build was cancelled"
    if request.state is State.FAILED:
        return request.failure.explain() if request.failure else "its build failed"
    if request.state is State.DONE:
        return "its build was not done yet, and has ended since"
    return (
        "it is built, and waits for its trial on the card"
        if not request.compiles
        else "it is being built in the background"
    )


def time_left(seconds: float) -> str:
    if seconds < _ABOUT_A_MINUTE_S:
        return f"about {max(10, round(seconds, -1)):.0f} seconds"
    return "about a minute" if (minutes := round(seconds / 60)) <= 1 else f"about {minutes} minutes"
