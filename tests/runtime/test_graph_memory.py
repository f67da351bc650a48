"""How long a step's program waits for its next CUDA graph."""

from comfyui_kiln.runtime.graphs.cuda_graphs import REPLAYS_TO_REPAY
from comfyui_kiln.runtime.graphs.memory import KeptProgram


def test_recordings_that_do_not_pay_come_ever_later_until_one_does():
    kept, waits = KeptProgram(tape=None, artifacts=[], program=None), []
    for launches in (0, REPLAYS_TO_REPAY - 1, 0, REPLAYS_TO_REPAY, 0):
        kept.note_recording()
        waits.append(kept.patience)
        kept.launches += launches
    assert waits == [1, 2, 4, 8, 1]
