"""The child process: it rebuilds a region from its skeleton, exports it, compiles it and tries it."""

import contextlib
import gc
import itertools
import sys
import time
import traceback
from functools import partial
from pathlib import Path

from ..watchdog import prepare_for_supervision

_POLL_S = 0.02
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def serve(folder: Path) -> None:
    """Carry out the tasks that appear in `folder`/0, /1, ... until the watchdog ends this process."""
    prepare_for_supervision()
    # At Python's default, collections take a quarter of the time that importing torch and its compiler does.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from ..backends.source import checkout_digest
    from ..contract import messages

    source = folder / messages.SOURCE
    if not source.exists() or source.read_text(encoding="utf-8") != checkout_digest():
        raise SystemExit("Kiln's files have changed since ComfyUI started. Restart ComfyUI.")
    import torch

    from . import comfyui, errors, job, rehearsal, timing, trial

    comfyui.start(messages.read(folder / messages.SETUP))
    for number in itertools.count():
        job_folder = folder / str(number)
        while not (job_folder / messages.TASK).exists():
            time.sleep(_POLL_S)
        task = messages.read(job_folder / messages.TASK)
        on_stage = partial(_note_stage, job_folder / messages.STAGES)
        try:
            kinds = {"tape": rehearsal, "trial": trial, "handle": timing}
            result = next((kinds[mark] for mark in kinds if mark in task), job).run(task, job_folder, on_stage)
        except Exception as error:
            traceback.print_exc()
            result = {"failure": errors.describe(error)}
        if torch.cuda.is_initialized():
            # A sampler may go on as soon as the result is there.
            gc.collect()
            with contextlib.suppress(RuntimeError):  # After a fault every call fails, and the result names it.
                torch.cuda.empty_cache()
        sys.stdout.flush()
        messages.write(job_folder / messages.RESULT, result)
        gc.collect()
        if number == 0:
            # What is left now is modules, which later collections need not walk again.
            gc.freeze()


def _note_stage(path: Path, stage: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(stage + "\n")
