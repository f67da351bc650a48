"""Has the worker record a tape as a CUDA graph first, since a recording that fails can abort the process."""

from collections.abc import Sequence

from ...contract.tape import Tape
from ..builds.kinds import Rehearsal, RehearsalRequest
from ..dispatch.region import Dispatch
from ..planning.plan import Compiled


def lack_of_rehearsal(dispatch: Dispatch, plans: Sequence[Compiled], tape: Tape, need_bytes: int) -> str:
    """Why the server may not record this tape yet. Empty once the worker has survived one of its kind.

    `plans` are those of the tape's artifacts. If the worker has not tried yet, it is asked to.
    """
    if not all(plan.only_launches for plan in plans):
        return "its artifacts do more than launch kernels"
    candidate, rehearsal = plans[0].candidate, Rehearsal(tape, [plan.artifact.entry for plan in plans], need_bytes)
    if isinstance(found := candidate.rehearsal(rehearsal), RehearsalRequest):
        found.address = dispatch.planner.address
        request = dispatch.queue.submit(found)
        if dispatch.node.waits:
            dispatch.step.is_steady = False
            dispatch.queue.wait(request)
            found = candidate.rehearsal(rehearsal)
    if isinstance(found, RehearsalRequest):
        return "the worker had not tried such a recording yet"
    return f"the worker's recording failed: {found.cause}" if found else ""
