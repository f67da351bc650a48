"""Runs a reproducer's build again, as it was or with changes."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .. import backends
from ..contract.messages import Setup
from ..runtime.builds.reproducer import RECORD, read_reproducer
from ..runtime.builds.worker_process import Answer, WorkerProcess, automatic_memory_cap, setup_for
from ..runtime.settings import nearest
from ..watchdog import Limits
from .context import CommandError, Context, add_common_arguments
from .devices import usable_device
from .numbers import at_least


def add_replay_arguments(parser: argparse.ArgumentParser, timeout_help: str) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a reproducer that you trust, or its name")
    parser.add_argument("--timeout", type=at_least(1.0), metavar="SECONDS", help=timeout_help)
    add_common_arguments(parser)


def _find_record(named: Path, context: Context) -> Path:
    if not named.exists() and (context.settings.cache_dir or context.home):
        in_cache = context.cache_folder / "reproducers" / named
        named = in_cache if in_cache.is_dir() else named
    if not named.exists():
        raise CommandError(f"There is no reproducer {named}.")
    if named.suffix.lower() == ".zip" and named.is_file():
        raise CommandError(f"Unpack {named} first, and name the folder that holds {RECORD}.")
    return named / RECORD if named.is_dir() else named


class Replay:
    def __init__(self, named: Path, context: Context) -> None:
        path = _find_record(named, context)
        try:
            record = read_reproducer(path)
        except ValueError as error:
            raise CommandError(str(error)) from error
        self.folder = path.parent
        self.task: dict[str, Any] = record["task"]
        self.recorded_kind: str = record["failure"]["kind"]
        self.recorded_stage: str = record["failure"]["stage"]
        self.title = f"{self.task['request']['region']} with {self.task['backend']} ({self.task['recipe']})"
        limits = record["limits"]
        memory_bytes = automatic_memory_cap() if limits["memory_is_automatic"] else limits["memory_bytes"]
        self.limits = Limits(limits["timeout_s"], memory_bytes, limits["stall_s"])
        self._require_backend()
        comfyui = str(context.require_comfyui()) if record["needs_comfyui"] else None
        self.setup: Setup = setup_for(self.task, {"comfyui": comfyui, "arguments": record["arguments"]})
        self._temp = context.temp
        self._worker: WorkerProcess | None = None

    def _require_backend(self) -> None:
        """A build that fails for what this machine lacks would pass for the recorded failure."""
        name, recipe = self.task["backend"], self.task["recipe"]
        if name not in backends.NAMES:
            raise CommandError(f"The reproducer needs the backend {name}, which this Kiln lacks.")
        backend = backends.backend(name)
        device = torch.device("cuda") if "card" in self.task else usable_device(self.task["request"]["device"])
        try:
            recipes = [known.name for known in backend.recipes(device, self.task["target"])]
        except backends.UnsupportedError as error:
            raise CommandError(f"The reproducer cannot run here: {error}") from error
        if draft := backends.draft(name, device):
            recipes.append(draft.name)
        if recipe not in recipes:
            hint = f'did you mean "{nearest(recipe, recipes)}"?'
            raise CommandError(f'The reproducer names the recipe "{recipe}", which {name} does not have; {hint}')
        if missing := backend.probe(device, recipe):
            raise CommandError("\n".join(f"The reproducer needs {lack.what}:\n{lack.fix}" for lack in missing))

    def __enter__(self) -> "Replay":
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker is not None:
            self._worker.close()

    def run(self, changes: Mapping[str, Any], limits: Limits, **callbacks: Any) -> Answer:
        """`callbacks` are those of `WorkerProcess.run`."""
        if self._worker is None or not self._worker.alive:
            self.__exit__()
            self._worker = WorkerProcess(self.setup, self._temp)
        return self._worker.run({**self.task, **changes}, limits, **callbacks)
