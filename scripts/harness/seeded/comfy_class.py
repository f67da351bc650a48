"""The tensors of any architecture, read from ComfyUI's own class for it."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from locations import GENERATED, comfyui_path

from .layers import Layout, RandomTensor

_QUERY_KEY_NORM = re.compile(r"\.(ln_[qk]|norm_(added_)?[qk]|([qk]|query|key)_norm)\.")


@dataclass(frozen=True, eq=False)
class ComfyClass:
    name: str
    arguments: Mapping[str, Any]
    context_width: int = 0
    takes_operations: bool = True
    # Arguments that newer versions require and older ones refuse.
    newer: Mapping[str, Any] = field(default_factory=dict)
    # Endings of tensor names, and the ending in published files, where ComfyUI's versions differ.
    renamed: tuple[tuple[str, str], ...] = ()
    # The class in `comfy.supported_models`, for a file that states it because detection would not allow these sizes.
    config: str | None = None
    # The shapes of tensors that the file holds beside the module's.
    beside: Mapping[str, list[int]] = field(default_factory=dict)

    @property
    def metadata(self) -> dict[str, str]:
        """What `node_pack/stated_models.py` reads."""
        return {"harness_class": self.config, "harness_arguments": json.dumps(self.arguments)} if self.config else {}

    def layout(self, shapes: Mapping[str, list[int]]) -> Layout:
        layout = {}
        for name, shape in {**shapes, **self.beside}.items():
            for ending, published in self.renamed:
                name = name.removesuffix(ending) + published if name.endswith(ending) else name
            layout[name] = _random_tensor(name, tuple(shape))
        return layout


def read_shapes(classes: Sequence[ComfyClass]) -> dict[ComfyClass, dict[str, list[int]] | str]:
    """Each class's shapes, or the error in building it. Importing ComfyUI takes seconds, and a class next to none."""
    with tempfile.TemporaryDirectory() as scratch:
        request, answer = Path(scratch, "request.json"), Path(scratch, "answer.json")
        # Some constructors compute with tensors, which the meta device cannot. Those models are all tiny.
        entries = [
            (entry.name, entry.arguments, entry.newer, entry.takes_operations, "cpu" if entry.config else "meta")
            for entry in classes
        ]
        request.write_text(json.dumps(entries), encoding="utf-8")
        subprocess.run(
            [sys.executable, Path(__file__).with_name("read_shapes.py"), comfyui_path(), request, answer],
            env={**os.environ, "PYTHONPYCACHEPREFIX": str(GENERATED / "bytecode")},
            check=True,
        )
        return dict(zip(classes, json.loads(answer.read_text(encoding="utf-8")), strict=True))


def _random_tensor(name: str, shape: tuple[int, ...]) -> RandomTensor:
    """Layers keep their input's variance. None starts at zero, so each one matters."""
    role = name.rpartition(".")[2]
    if role == "bias":
        return RandomTensor(shape, 0.05)
    if role == "weight" and len(shape) > 1:
        return RandomTensor(shape, 1 / math.sqrt(math.prod(shape[1:])))
    if role in ("weight", "scale", "gamma"):
        # Above 1 to sharpen the softmax: a flat one would hide a wrong attention.
        return RandomTensor(shape, 0.1, mean=1.4 if _QUERY_KEY_NORM.search(name) else 1.0)
    # Tables of modulations, positions and padding tokens.
    return RandomTensor(shape, 0.3)
