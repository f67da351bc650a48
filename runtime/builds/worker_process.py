"""The server's end of a worker. It stays warm between tasks, since importing torch takes longer than most builds."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...backends.kept_files import FOLDER_VARIABLE, KEPT_FILES
from ...backends.source import checkout_digest
from ...contract import messages
from ...store import Scratch, has_room
from ...watchdog import Child, Limits, Outcome, Usage, available_memory

PACK_ROOT = Path(__file__).resolve().parents[2]
INTERMEDIATES_VARIABLE = "KILN_INTERMEDIATES"
"""Names a folder in which compilers keep their headers and object files from one worker to the next."""
BEFORE_COMPILER = ("start", "export")
"""The stages in which no backend has had a say yet."""
_KINDS = {"error": "compiler", "done": "crash"}
_LONGEST_LINE = 300
_FREE_MEMORY_SHARE = 0.8
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def automatic_memory_cap() -> int:
    return int(available_memory() * _FREE_MEMORY_SHARE)


def setup_for(task: Mapping[str, Any], setup: messages.Setup) -> messages.Setup:
    """A task with a described card needs a worker of its own kind."""
    if "card" not in task:
        return setup
    described: messages.Setup = {**setup, "arguments": {**setup["arguments"], "cpu": False}, "card": task["card"]}
    described.pop("allocator", None)
    return described


def device_variables(setup: messages.Setup, inherited: Mapping[str, str]) -> dict[str, str]:
    """Those that keep a worker off the card, or give it the server's allocator."""
    if "card" in setup:
        # Windows takes an empty value for none.
        return {"CUDA_VISIBLE_DEVICES": "-1"}
    if "allocator" not in setup:
        return {}
    # ComfyUI asks for a backend in a variable, which had no effect on the server if a pack had imported torch before.
    variables = {}
    for name in [name for name in _ALLOCATOR_VARIABLES if name in inherited] or _ALLOCATOR_VARIABLES[:1]:
        others = [
            each for each in inherited.get(name, "").split(",") if each and each.split(":")[0].strip() != "backend"
        ]
        variables[name] = ",".join([*others, f"backend:{setup['allocator']}"])
    return variables


@dataclass
class Answer:
    """How a task ended. `folder` lasts until the worker's next task."""

    folder: Path
    stage: str
    record: dict[str, Any] = field(default_factory=dict)
    kind: str | None = None
    """The kind of failure, or "cancelled". None after a success."""
    cause: str = ""
    log: str = ""
    stacks: str = ""
    starved_s: float = 0.0
    """Spent waiting for a core, which does not count against a deadline."""


class WorkerProcess:
    def __init__(self, setup: messages.Setup, temp: Path, *, low_priority: bool = False) -> None:
        """Raises OSError if `temp` takes no files."""
        self.setup, self.low_priority = setup, low_priority
        self._scratch = Scratch(temp)
        folder = self._scratch.path
        self._tasks = 0
        self.idle_bytes = 0
        """The memory that it held when its last task ended."""
        command = [sys.executable, *(["-s"] if sys.flags.no_user_site else []), str(PACK_ROOT / "__main__.py")]
        command += ["--worker", str(folder)]
        try:
            (folder / "tmp").mkdir()
            messages.write(folder / messages.SETUP, setup)
            (folder / messages.SOURCE).write_text(checkout_digest(), encoding="utf-8")
        except OSError:
            self._scratch.remove()
            raise
        intermediates = Path(os.environ.get(INTERMEDIATES_VARIABLE) or folder).absolute()
        environment = {
            **os.environ,
            **device_variables(setup, os.environ),
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder / "tmp")),
            "TORCHINDUCTOR_CACHE_DIR": str(intermediates / "i"),
            "TRITON_CACHE_DIR": str(intermediates / "t"),
            # A cubin would otherwise hold the path of its source, and with that the user's name.
            "TRITON_DISABLE_LINE_INFO": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8:backslashreplace",
            **({FOLDER_VARIABLE: str(KEPT_FILES.folder)} if KEPT_FILES.folder else {}),
        }
        self._child = Child(command, log_path=folder / "log.txt", env=environment, low_priority=low_priority)

    def __enter__(self) -> "WorkerProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int | None:
        return self._child.pid

    @property
    def alive(self) -> bool:
        return self._child.alive

    def run(
        self,
        task: Mapping[str, Any],
        limits: Limits,
        *,
        artifacts: Sequence[Path] = (),
        cancelled: Callable[[], bool] | None = None,
        on_progress: Callable[[str, Usage], object] | None = None,
    ) -> Answer:
        """Block until the task ends. `artifacts` are copied in for it. Raises OSError if it cannot be handed over."""
        shutil.rmtree(self._scratch.path / str(self._tasks - 1), ignore_errors=True)
        folder = self._scratch.path / str(self._tasks)
        # The worker waits for this number until a task is there, so a hand-over that failed is made in the same place.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for number, artifact in enumerate(artifacts):
            shutil.copytree(artifact, folder / messages.artifact_folder(number))
        messages.write(folder / messages.TASK, task)
        self._tasks += 1

        outcome = self._child.watch(
            limits,
            until=(folder / messages.RESULT).exists,
            cancelled=cancelled,
            on_usage=lambda usage: on_progress and on_progress(_stage(folder), usage),
        )
        self._child.kill_descendants()
        self.idle_bytes = outcome.usage.memory_bytes
        answer = Answer(folder, _stage(folder), log=self._child.log_text(), stacks=outcome.stacks)
        answer.starved_s = outcome.usage.starved_s
        if outcome.kind != "done" or not (folder / messages.RESULT).exists():
            answer.kind, answer.cause = _explain(outcome, answer)
        elif "failure" in (record := messages.read(folder / messages.RESULT)):
            answer.kind, answer.cause = record["failure"]["kind"], record["failure"]["detail"]
        else:
            answer.record = record
        # A full disk fails a worker in any number of ways, none of which should be remembered against the block.
        if answer.kind not in (None, "cancelled") and (answer.kind == "disk" or not has_room(self._scratch.path)):
            answer.kind = "disk"
            answer.cause = f"the disk that holds {self._scratch.path.parent} is full ({answer.cause.rstrip('.')})"
        return answer

    def close(self) -> None:
        self._child.close()
        self._scratch.remove()


def _stage(folder: Path) -> str:
    try:
        return (folder / messages.STAGES).read_text(encoding="utf-8", errors="replace").splitlines()[-1]
    except (OSError, IndexError):
        return "start"


def _explain(outcome: Outcome, answer: Answer) -> tuple[str, str]:
    if outcome.kind not in _KINDS:
        return outcome.kind, outcome.detail
    # The worker ended by itself, and its last line is most likely an exception.
    last_line = "".join(filter(str.isprintable, answer.log.strip().rpartition("\n")[2]))[:_LONGEST_LINE]
    return "unavailable" if answer.stage == "start" else _KINDS[outcome.kind], f"{outcome.detail} {last_line}".strip()
