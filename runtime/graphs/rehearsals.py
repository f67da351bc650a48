"""Has the worker record a tape as a CUDA graph first, since a recording that fails can abort the process."""

from collections.abc import Callable, Hashable, Sequence

from ...contract.tape import Tape
from ..builds.request import BuildRequest, Priority, Rehearsal
from ..dispatch.region import Dispatch
from ..planning.plan import Compiled


class Rehearsals:
    """Those that one run has asked about."""

    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch
        self._states: dict[Hashable, BuildRequest | str] = {}

    def obstacle(self, subject: Hashable, plans: Sequence[Compiled], tape: Callable[[], Tape], need_bytes: int) -> str:
        """Why the server may not record this tape yet. Empty once the worker has survived one of its kind.

        `plans` are those of the tape's artifacts. `subject` stands for the tape, which is made only when it is needed.
        """
        state = self._states.get(subject)
        if state is None or (isinstance(state, BuildRequest) and state.has_ended):
            rehearsal = Rehearsal(tape(), [plan.artifact.entry for plan in plans], need_bytes)
            state = self._states[subject] = self._look_up(rehearsal, plans, may_ask=state is None)
        return state if isinstance(state, str) else "the worker is to try the recording first, between prompts"

    def _look_up(self, rehearsal: Rehearsal, plans: Sequence[Compiled], *, may_ask: bool) -> BuildRequest | str:
        dispatch = self._dispatch
        if not all(plan.only_launches for plan in plans):
            return "its artifacts do more than launch kernels"
        found = plans[0].candidate.rehearsal(rehearsal)
        if not isinstance(found, BuildRequest):
            return f"the worker's recording failed: {found.cause}" if found else ""
        if not may_ask:
            return "the worker's recording was cancelled"
        found.address, found.priority = dispatch.planner.address, Priority.NEEDED
        request = dispatch.queue.submit(found)
        if not dispatch.node.waits:
            return request
        dispatch.step.is_steady = False
        dispatch.queue.wait(request)
        return self._look_up(rehearsal, plans, may_ask=False)
