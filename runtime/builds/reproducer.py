"""The folder that a failure leaves behind: enough to replay it, and nothing private."""

import functools
import importlib.metadata
import json
import os
import platform
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError, create_model

from ... import __version__
from ...contract import messages
from ..failure import Failure
from ..json_files import JsonFileError, read_json
from ..privacy import scrubbed
from .worker_process import PACK_ROOT, Answer

REPRODUCER_FORMAT = 1
RECORD = "reproducer.json"
VERSIONS = "versions.json"
_KEPT = 50
_LARGEST_RECORD_MB = 64
_PACKAGES = (
    "torch",
    "triton",
    "triton-windows",
    "iree-base-compiler",
    "iree-base-runtime",
    "torch-tensorrt",
    "torch-tensorrt-rtx",
    "tensorrt-rtx",
)
_ROWS = list[list[Any]]
_FORM = {
    "failure": {"kind": str, "stage": str},
    "task": {
        "request": {
            "region": str,
            "device": str,
            "skeleton": {"class": list[str], "attributes": dict, "tensors": _ROWS, "children": _ROWS},
            "call": Any,
            "inputs": _ROWS,
            "weights": _ROWS,
            "options": dict,
            "opaque_attention": bool,
        },
        "dynamic": list[list[int]],
        "backend": str,
        "recipe": str,
        "flags": list[str],
        "target": str | None,
        "cut": list | None,
    },
    "needs_comfyui": bool,
    "arguments": dict,
    "limits": {"timeout_s": PositiveFloat, "stall_s": PositiveFloat, "memory_bytes": int, "memory_is_automatic": bool},
}


@functools.cache
def _commit() -> str:
    """Empty unless Kiln is a clone. The last line of git's log of HEAD has the old commit, and then the new."""
    with suppress(OSError, IndexError):
        return (PACK_ROOT / ".git" / "logs" / "HEAD").read_bytes().splitlines()[-1].split()[1][:7].decode()
    return ""


def versions() -> dict[str, str]:
    found = {"kiln": __version__, "python": platform.python_version(), "system": platform.system()}
    if commit := _commit():
        found = {"kiln": __version__, "commit": commit, **found}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def write_reproducer(
    parent: Path,
    failure: Failure,
    task: messages.BuildTask,
    setup: messages.Setup,
    facts: Mapping[str, Any],
    answer: Answer | None,
    places: Mapping[str, object],
) -> Path | None:
    """`facts` holds `limits`, `hardware` and the version of `comfyui`. None if the disk takes no more."""
    name = re.sub(r"\W", "", failure.region, flags=re.ASCII)[:24]
    folder = parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{os.urandom(2).hex()}"
    record = {
        "format": REPRODUCER_FORMAT,
        "failure": asdict(failure),
        "task": task,
        "needs_comfyui": setup["comfyui"] is not None,
        "arguments": setup["arguments"],
        "limits": facts["limits"],
    }
    texts = {
        RECORD: json.dumps(record, indent=1),
        VERSIONS: json.dumps({**versions(), "comfyui": facts["comfyui"], **facts["hardware"]}, indent=1),
        "commands.txt": _commands(task, folder.name, answer.log if answer else ""),
        "log.txt": answer.log if answer else failure.cause,
        "stacks.txt": answer.stacks if answer else "",
    }
    if answer is not None:
        texts.update(graph_files(answer))
    try:
        folder.mkdir(parents=True)
        for file_name, text in texts.items():
            private = {"comfyui": setup["comfyui"], "scratch": answer and answer.folder.parent, **places}
            (folder / file_name).write_text(scrubbed(text, private), encoding="utf-8", errors="replace")
        for old in sorted(path.parent for path in parent.glob(f"*/{RECORD}"))[:-_KEPT]:
            shutil.rmtree(old, ignore_errors=True)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return folder


def graph_files(answer: Answer) -> dict[str, str]:
    """The exported graph, and the compiler's own input where the backend wrote one."""
    texts = {}
    for path in (answer.folder / messages.GRAPH, *(answer.folder / messages.ARTIFACT).glob("*.mlir")):
        with suppress(OSError):
            texts[path.name] = path.read_text(encoding="utf-8", errors="replace")
    return texts


def compiler_commands(log: str) -> list[str]:
    """The command lines that a backend printed."""
    return [line for line in log.splitlines() if " -o " in line]


def _commands(task: messages.BuildTask, name: str, log: str) -> str:
    lines = [
        f"# Backend {task['backend']}, recipe {task['recipe']}, flags {json.dumps(task['flags'])}",
        "# In a clone, write ComfyUI's Python and Kiln's folder in place of kiln. This file names no folder of yours.",
        f"kiln repro {name}",
        f"kiln bisect {name}",
        *compiler_commands(log),
    ]
    return "\n".join(lines) + "\n"


def read_reproducer(path: Path) -> dict[str, Any]:
    """`path` is a reproducer's record. Raises ValueError with the reason if it cannot be replayed."""
    if not path.exists():
        raise ValueError(f"{path.parent} is not a reproducer: it has no {path.name}.")
    try:
        record = read_json(path, _LARGEST_RECORD_MB)
    except JsonFileError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(record, dict) or "format" not in record:
        raise ValueError(f"{path} is not the {RECORD} of a reproducer.")
    if record["format"] != REPRODUCER_FORMAT:
        raise ValueError(f"{path} has format {record['format']!r}, and this Kiln reads {REPRODUCER_FORMAT}.")
    try:
        return _model(_FORM).model_validate(record).model_dump()
    except ValidationError as error:
        flaw = error.errors()[0]
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in flaw["loc"])[1:]
        words = {"missing": "is missing", "greater_than": "must be more than 0"}.get(flaw["type"])
        words = words or f"cannot be {json.dumps(flaw['input'])[:60]}"
        raise ValueError(f'{path} is damaged: "{name}" {words}.') from error


def _model(form: Mapping[str, Any]) -> type[BaseModel]:
    """Every field of `form` is required. Others pass through as they are, since the worker may know more of them."""
    fields: dict[str, Any] = {name: (_model(of) if isinstance(of, dict) else of, ...) for name, of in form.items()}
    return create_model("Reproducer", __config__=ConfigDict(extra="allow"), **fields)
