"""A failure, and how it is put to users: stage, cause, what Kiln did instead, what they can do, and a reproducer."""

import re
from dataclasses import dataclass

from .advice import runnable

_RETRY = "then run `kiln retry`"
_WHERE_LIMITS_ARE = "in Kiln Options if the workflow has that node, and otherwise in Kiln's settings"
BUG_ADVICE = "This is a bug in Kiln. Please report it with the traceback from ComfyUI's log."
_ADVICE = {
    "timeout": f"Raise timeout_s {_WHERE_LIMITS_ARE}, or choose another backend.",
    "stalled": f"Look for what blocks the compiler, such as a virus scanner or a hung drive, {_RETRY}.",
    "memory": f"Raise memory_gb {_WHERE_LIMITS_ARE}, or close other programs.",
    "crash": f"Update the compiler or choose another backend, {_RETRY}. The reproducer is ready for a bug report.",
    "compiler": "Choose another backend, or report it with the reproducer. `kiln doctor` checks the installation.",
    "mismatch": "Choose another backend, or report it with the reproducer.",
    "unavailable": "`kiln doctor` lists what is missing and how to install it.",
    "disk": "Free some space, and the next prompt tries again. Or set temp_dir and cache_dir to another disk.",
}
_UNTRACED_ADVICE = "The block could not be traced. If the cause has passed, run `kiln retry`; if not, report it."
_STAGES = {
    "probe": "before the build",
    "start": "while its worker started",
    "rehearsal": "when the worker recorded it as a CUDA graph",
    "recording": "in the server",
    "load": "when the artifact was loaded",
    "verify": "at the comparison with eager",
    "run": "while the artifact ran",
}
_STICKY_ERROR = re.compile(
    r"illegal (memory access|instruction)|misaligned address|launch (failure|timed out)|device-side assert"
    r"|hardware stack error|invalid program counter|CUDA_ERROR_(ILLEGAL_ADDRESS|LAUNCH_FAILED)"
)


class KilnError(RuntimeError):
    """Ends the prompt with an ordinary node error, under `on_failure=error`."""


@dataclass(frozen=True)
class Failure:
    kind: str
    backend: str
    region: str
    stage: str
    cause: str
    advice: str = ""
    """In place of the usual advice for its kind."""
    reproducer: str = ""

    @property
    def remedy(self) -> str:
        return runnable(self.advice or (_UNTRACED_ADVICE if self.is_untraced else _ADVICE[self.kind]))

    @property
    def is_untraced(self) -> bool:
        """Whether the block's own code raised in the worker, before any compiler had a say. Its parts may compile."""
        return (self.kind, self.stage) == ("compiler", "export")

    def explain(self, *, falls_back: bool = True) -> str:
        when = _STAGES.get(self.stage, f"at the stage {self.stage}")
        instead = "It runs uncompiled, so the picture is not affected." if falls_back else "on_failure is set to error."
        if self.stage in ("rehearsal", "recording"):
            instead = "It still runs compiled, without a graph."
        sentences = [
            f"{self.region} failed with {self.backend} {when} ({self.kind}): {self.cause.rstrip('.')}.",
            instead,
            self.remedy,
            self.reproducer and f"Reproducer: {self.reproducer}",
        ]
        return " ".join(filter(None, sentences))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def is_device_fault(error: BaseException) -> bool:
    """Whether a kernel has broken the GPU's context, so that every later call in this process fails as well."""
    return _STICKY_ERROR.search(str(error)) is not None
