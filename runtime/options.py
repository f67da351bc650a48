"""What a workflow asks for through the nodes' widgets, and what is left of it under the owner's limits."""

from dataclasses import dataclass, field
from typing import Any

from .settings import DEFAULT, LARGEST_NUMBER, Settings

AUTO = "auto"
MODES = ("background", "wait", "off")
ON_FAILURE = ("fallback", "error")
PRECISIONS = ("model", "bf16", "fp16", "int8")
EFFORTS = ("normal", "high")
ATTENTIONS = ("model", "int8")
SHAPES = (AUTO, "static", "dynamic")
DEFAULT_TIMEOUT_S = 600
LEAST_MEMORY_GB = 0.1


@dataclass(frozen=True)
class Options:
    timeout_s: float = DEFAULT_TIMEOUT_S
    memory_gb: float = 0.0
    """0 takes the cap from free memory."""
    precision: str = PRECISIONS[0]
    shapes: str = SHAPES[0]
    effort: str = EFFORTS[0]
    attention: str = ATTENTIONS[0]

    def __post_init__(self) -> None:
        if not (self.memory_gb == 0 or self.memory_gb >= LEAST_MEMORY_GB):
            raise ValueError(f"memory_gb is {self.memory_gb}. Use {LEAST_MEMORY_GB} or more, or 0 for automatic.")
        # A value that comes over a link has not passed the widget's range.
        if self.memory_gb > LARGEST_NUMBER:
            raise ValueError(f"memory_gb is {self.memory_gb}. Use at most {LARGEST_NUMBER:.0f}.")


@dataclass(frozen=True)
class NodeOptions:
    backend: str = AUTO
    mode: str = MODES[0]
    on_failure: str = ON_FAILURE[0]
    options: Options | None = None
    node_id: str | None = field(default=None, compare=False)
    needs_final_code: bool = False
    """Whether the run is there to measure the backend, so that a draft will not do."""

    @property
    def is_off(self) -> bool:
        """It keeps its model out of Kiln even with the setting `apply` at `everywhere`."""
        return self.mode == "off"

    @property
    def is_strict(self) -> bool:
        """Whether a failure ends the prompt."""
        return self.on_failure == "error"

    @property
    def waits(self) -> bool:
        return self.mode == "wait"

    @property
    def takes_drafts(self) -> bool:
        """Not if a failed build must end this very prompt, or a cold run must have the bits of a warm one."""
        is_static = self.options is not None and self.options.shapes == "static"
        return self.waits and not (self.is_strict or is_static or self.needs_final_code)

    @property
    def lowers_precision(self) -> bool:
        return self.options is not None and self.options.precision != PRECISIONS[0]

    @property
    def shaping_options(self) -> tuple[str, ...]:
        """Those that change which code a step runs."""
        options = self.options or Options()
        return options.precision, options.shapes, options.effort, options.attention

    def in_force(self, settings: Settings) -> dict[str, tuple[Any, str]]:
        """Each widget's effective value and where it came from."""
        values = {
            name: (getattr(self, name), "the node" if self.node_id else DEFAULT)
            for name in ("backend", "mode", "on_failure")
        }
        origin = "Kiln Options" if self.options else DEFAULT
        values.update({name: (value, origin) for name, value in vars(self.options or Options()).items()})
        for name in ("timeout_s", "memory_gb"):
            limit, asked = getattr(settings, name), values[name][0]
            if limit is not None and (self.options is None or not 0 < asked <= limit):
                overruled = f", which limits the {asked:g} of Kiln Options" if self.options and asked else ""
                values[name] = (limit, settings.origins[name] + overruled)
        return values
