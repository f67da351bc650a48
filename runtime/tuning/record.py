"""The times of one model's real steps on this machine, with Kiln and without. The cache keeps them across restarts."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field

import torch
from torch import nn

from ...backends.source import checkout_digest
from ...contract import digest
from .. import host
from ..artifacts.history import History

RECORD_FORMAT = 1
KEPT_STEPS = 20
_KEPT_WORKLOADS = 64
_NOTABLE_GROWTH = 1.25


@dataclass
class Steps:
    """Those of one workload that made the same number of calls. One that a step cache cuts short makes fewer."""

    eager_s: float | None = None
    """The fastest uncompiled one."""
    artifacts: str = ""
    """A digest of those that the compiled ones used."""
    compiled_s: list[float] = field(default_factory=list)
    """The latest compiled ones."""
    probe_s: list[float] = field(default_factory=list)
    """Those that ran uncompiled between these, to be timed."""


@dataclass
class Workload:
    """The steps at one size, with the same options."""

    by_calls: dict[str, Steps] = field(default_factory=dict)
    probes: int = 0
    steps_to_sit_out: int = 0
    """After compiled steps were found to be slower."""
    seconds: float = 0.0
    """Spent in compiled steps."""


class ModelRecord:
    """Models of one architecture and one type of weights share it, whatever their checkpoints and LoRAs."""

    def __init__(self, history: History, name: str) -> None:
        self._history, self._name = history, name
        stored = history.steps(name) or {}
        self.workloads: dict[str, Workload] = {}
        for key, each in stored["workloads"].items() if stored.get("format") == RECORD_FORMAT else ():
            by_calls = {calls: Steps(**steps) for calls, steps in each["by_calls"].items()}
            self.workloads[key] = Workload(**{**each, "by_calls": by_calls})
        self.seconds: float = stored.get("seconds", 0.0) if stored.get("format") == RECORD_FORMAT else 0.0
        """Spent in all its runs, compiled or not."""
        self.due_probes: set[str] = set()
        """The workloads whose next step is to be timed uncompiled."""
        self.steps_in_doubt: Counter[str] = Counter()
        """By workload, how many showed no gain while the worker had not timed their blocks."""
        self._saved = self._outline()

    def workload(self, key: str) -> Workload:
        """The least recently asked for is forgotten when there are too many."""
        workload = self.workloads[key] = self.workloads.pop(key, Workload())
        if len(self.workloads) > _KEPT_WORKLOADS:
            del self.workloads[next(iter(self.workloads))]
        return workload

    def save(self) -> None:
        """Writes it if a later start would decide anything differently, which after most runs it would not."""
        if (outline := self._outline()) != self._saved:
            self._saved = outline
            workloads = {key: asdict(each) for key, each in self.workloads.items()}
            note = {"format": RECORD_FORMAT, "workloads": workloads, "seconds": self.seconds}
            self._history.note_steps(self._name, note)

    def _outline(self) -> object:
        return int(math.log(1 + self.seconds, _NOTABLE_GROWTH)), {
            key: (
                each.probes,
                each.steps_to_sit_out,
                int(math.log(1 + each.seconds, _NOTABLE_GROWTH)),
                [(steps.eager_s, steps.artifacts, len(steps.compiled_s)) for steps in each.by_calls.values()],
            )
            for key, each in self.workloads.items()
        }


def record_name(model: nn.Module) -> str:
    """Names all that decides how fast a step of a given size is."""
    weights = list(model.parameters())
    kinds = sorted({f"{type(weight).__name__} {weight.dtype}" for weight in weights})
    machine = host.card_name() if host.has_cuda() else torch.get_num_threads()
    code = checkout_digest(), torch.__version__, host.version(), getattr(host.attention_function(), "__name__", "")
    return f"{type(model).__name__} {digest([sum(map(torch.Tensor.numel, weights)), kinds, machine, code])}"
