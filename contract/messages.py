"""The files through which the server hands a job to the worker and reads its answer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from ..system import patient_files
from .card import Card
from .sizes import Condition
from .tape import Tape
from .values import Spec

SETUP = "setup.json"
TASK = "task.json"
RESULT = "result.json"
STAGES = "stages.txt"
GRAPH = "graph.txt"
OPERATIONS = "operations.txt"
ARTIFACT = "artifact"

PATCH_TABLES = ("patches", "patches_replace")
"""The entries of `transformer_options` that hold other nodes' code by name. A missing table counts as empty."""
ABSENT: Spec = ("absent",)
"""In place of the value of an attribute that a module lacks."""
WEIGHT = "weight"
"""Begins the spec of a weight that the trace holds in another form than the server. Facts about it follow."""
STORED = "stored"
"""In place of a dtype: the one that the weight is stored in."""

Casts = dict[str, list[str] | None]
"""By a layer's path, the dtypes in which it asks for its weight and bias, where these are not the inputs' own.

None stands for a layer whose tensors the block reads directly, without ComfyUI's casts and patches.
"""
SOURCE = "source.txt"
"""Holds the digest of the server's own copy of the code that it shares with the worker."""


class _DeviceSetup(TypedDict, total=False):
    card: Card
    """With it the worker sees no GPU, and ComfyUI is imported as it would be on this one."""
    allocator: str
    """The backend of the server's CUDA allocator."""
    pack_folders: list[str]
    """Without it, ComfyUI's own `custom_nodes`."""


class Setup(_DeviceSetup):
    """What a worker needs to import ComfyUI as the server did."""

    comfyui: str | None
    arguments: dict[str, Any]


class Request(TypedDict):
    """One region call, without any weight or activation."""

    region: str
    device: str
    skeleton: dict[str, Any]
    call: Spec
    inputs: list[tuple[list[int], str]]
    weights: list[tuple[list[int], str]]
    options: dict[str, Any]
    opaque_attention: bool
    """Whether attention must go through the user's own function, out of the compiler's sight."""


class _BuildOptions(TypedDict, total=False):
    precision: str
    """Of the matrix work. Absent for the model's own."""
    any_batch: bool
    """Whether a batch that may vary may also be one."""
    card: Card
    """Build for it on fake tensors. The record then has a `trial`, which is still to be run."""


class BuildTask(_BuildOptions):
    request: Request
    dynamic: list[list[int]]
    """For each input, the dimensions that may vary."""
    backend: str
    recipe: str
    flags: list[str]
    target: str | None
    """Other hardware to build for. Such an artifact gets no trial run here."""
    cut: tuple[int, int] | None
    """Build only this range of the graph's operations."""


class TrialPlan(TypedDict):
    """What is left to do on the card for an artifact that was built without it. Bytes are estimates."""

    shapes: list[list[int]]
    """Of the trial's inputs: small ones, if the artifact takes them."""
    trial_bytes: int
    timing_bytes: int
    """At the build's own sizes."""
    input_bytes: int
    """At the build's own sizes too."""


class ArtifactTask(TypedDict):
    request: Request
    backend: str
    handle: dict[str, Any]
    """Of the artifact that lies in the job's folder."""
    int8_copies: list[int]


class TrialTask(ArtifactTask):
    trial: TrialPlan
    precision: str


class TimingTask(ArtifactTask):
    shares_weights: bool
    """Whether the weights may overlap in memory."""


class RehearsalTask(TypedDict):
    tape: Tape
    device: str
    artifacts: list[tuple[str, dict[str, Any]]]
    """The backend and the handle of each that the tape calls. They lie in the job's folder, by `artifact_folder`."""


class Guards(TypedDict):
    """What a trace assumed. Paths lead into `transformer_options`, or from a module's name through attributes."""

    presence: list[tuple[list[str], str]]
    values: list[tuple[list[str], Spec]]
    keys: list[tuple[list[str], list[str]]]
    code: list[tuple[str, str, str]]
    sizes: list[Condition]
    attributes: list[tuple[str, str, Spec]]
    """Each that the block read: the dotted path of its module, its name, and its value or ABSENT."""


def artifact_folder(number: int) -> str:
    return f"{ARTIFACT}{number or ''}"


def presence(table: Mapping[str, Any], name: str) -> str:
    if name not in table:
        return "absent"
    return "none" if table[name] is None else "set"


def write(path: Path, message: object) -> None:
    """The reader polls, so the file appears whole or not at all."""
    partial = path.with_suffix(".part")
    partial.write_text(json.dumps(message), encoding="utf-8")
    patient_files.replace(partial, path)


def read(path: Path) -> Any:
    return json.loads(patient_files.read_bytes(path))
