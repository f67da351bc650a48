"""What a part measures, and how it hands that over: a pair of files for each figure, as soon as it has one."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

PLAIN, LORA, SHORT = "plain", "LoRA", "LoRA, short of VRAM"
SETTINGS = (PLAIN, LORA, SHORT)


@dataclass(frozen=True)
class Figure:
    case: str
    setting: str
    contender: str
    first_prompt_seconds: float
    """The first in this setting after the builds. With the default widgets it loads, compares and records them."""
    later_prompt_seconds: float
    step_seconds: float
    """These two are medians over the later prompts."""
    on_card: float | None
    """The share of the weights that was in VRAM afterwards."""
    compiled: float | None
    """The share of Kiln's region calls that ran compiled. For TorchCompileModel, 1 if it made any graph."""
    problems: list[str]
    result: NDArray[np.float32] = field(repr=False, compare=False)

    def save(self, folder: Path) -> None:
        stem = folder / f"{self.case}-{SETTINGS.index(self.setting)}-{self.contender}"
        facts = asdict(self)
        np.save(stem.with_suffix(".npy"), facts.pop("result"))
        # The record comes last and whole, since the part can be ended at any moment.
        stem.with_suffix(".partial").write_text(json.dumps(facts), encoding="utf-8")
        stem.with_suffix(".partial").replace(stem.with_suffix(".json"))


def load_figures(folder: Path) -> list[Figure]:
    return [
        Figure(**json.loads(record.read_text(encoding="utf-8")), result=np.load(record.with_suffix(".npy")))
        for record in folder.glob("*.json")
    ]
