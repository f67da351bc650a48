"""Leaves CUDA graphs off for a card on which a server died while it recorded one."""

import torch

from ...store import Key
from ..artifacts.history import Circumstances, History
from ..failure import Failure

_CAUSE = "the server died while it recorded one on this card"
_ADVICE = "CUDA graphs stay off for this card until Kiln or torch is updated, or until you run `kiln retry`."
_CIRCUMSTANCES = Circumstances(0, 0, 0, memory_is_automatic=False, toolchain=torch.__version__)


def note_death(history: History, card: str) -> Failure:
    failure = Failure("crash", "CUDA graphs", card, "recording", _CAUSE, _ADVICE)
    history.note_failure(Key({"graphs on": card}), None, failure, _CIRCUMSTANCES)
    return failure


def obstacle(history: History, card: str) -> str:
    return _CAUSE if history.failure(Key({"graphs on": card}), "", _CIRCUMSTANCES) else ""
