"""Runs a reproducer's build again, as it was or with changes."""

import argparse
from pathlib import Path
from typing import Any

from .. import backends
from ..contract.messages import Setup
from ..runtime.reproducer import read_reproducer
from ..runtime.worker_process import Answer, WorkerProcess, automatic_memory_cap
from ..watchdog import Limits
from .context import CommandError, Context, add_common_arguments


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be more than 0")
    return float(text)


def add_replay_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a reproducer, or its name in the cache")
    parser.add_argument("--timeout", type=_seconds, metavar="SECONDS", help="for each build (default: as recorded)")
    add_common_arguments(parser)


class Replay:
    def __init__(self, options: argparse.Namespace, context: Context) -> None:
        self.folder: Path = options.folder
        if not self.folder.exists() and (context.settings.cache_dir or context.home):
            in_cache = context.cache_folder / "reproducers" / self.folder
            self.folder = in_cache if in_cache.is_dir() else self.folder
        try:
            record = read_reproducer(self.folder)
            limits = record["limits"]
            self.task: dict[str, Any] = record["task"]
            self.recorded_kind: str = record["failure"]["kind"]
            self.recorded_stage: str = record["failure"]["stage"]
            self.title = f"{self.task['request']['region']} with {self.task['backend']} ({self.task['recipe']})"
            memory_bytes = automatic_memory_cap() if limits["memory_is_automatic"] else int(limits["memory_bytes"])
            self._limits = Limits(options.timeout or float(limits["timeout_s"]), memory_bytes, float(limits["stall_s"]))
            self.flags = [str(flag) for flag in self.task["flags"]]
        except ValueError as error:
            raise CommandError(str(error)) from error
        except (KeyError, TypeError) as error:
            raise CommandError(f"The reproducer in {self.folder} is damaged: {error!r}.") from error
        if self.task["backend"] not in backends.NAMES:
            raise CommandError(f"The reproducer needs the backend {self.task['backend']}, which this Kiln lacks.")
        comfyui = str(context.require_comfyui()) if record.get("needs_comfyui") else None
        self.setup: Setup = {"comfyui": comfyui, "arguments": record["arguments"]}
        self._temp = context.temp
        self._worker: WorkerProcess | None = None

    def __enter__(self) -> "Replay":
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker is not None:
            self._worker.close()

    def run(self, **changes: Any) -> Answer:
        if self._worker is None or not self._worker.alive:
            self.__exit__()
            self._worker = WorkerProcess(self.setup, self._temp)
        return self._worker.run({**self.task, **changes}, self._limits)
