"""Builds and runs a tiny graph with each backend, in a worker as any other build."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ... import backends
from ...backends.interface import Advising, Missing
from ...contract.card import typical_card
from ...contract.messages import BuildTask, Request
from ...contract.values import encode
from ...watchdog import Limits
from ..artifacts.cache import GB
from ..builds.worker_process import WorkerProcess, automatic_memory_cap, setup_for
from ..options import DEFAULT_TIMEOUT_S
from ..planning.ladder import ladder
from ..settings import Settings

_WIDTH = 64


@dataclass(frozen=True)
class Finding:
    backend: str
    state: str
    """One of works, unsupported, missing and failed."""
    detail: str
    fixes: tuple[str, ...] = ()


def default_device() -> torch.device:
    """The one that ComfyUI takes when no flag tells it otherwise."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def describe_device(device: torch.device) -> str:
    if device.type == "mps":
        return "mps (Apple's GPU)"
    name_of = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return f"{device} ({name_of(device)})" if name_of else str(device)


def verdict(device: torch.device, findings: Sequence[Finding]) -> str:
    """What Kiln can do for the device."""
    named = describe_device(device)
    working = [finding.backend for finding in findings if finding.state == "works"]
    failed = [finding.backend for finding in findings if finding.state == "failed"]
    if all(finding.state == "unsupported" for finding in findings):
        return f"No backend that was checked serves {named}. Models run on it uncompiled, as without Kiln."
    if not working:
        return f"Kiln needs attention before it can compile for {named}. Until then, models run uncompiled."
    text = f"Kiln can compile for {named} with {' and '.join(working)}."
    if not set(working) & set(backends.LIKELIEST_FIRST):
        text += " Name that backend in the node, as auto does not use it."
    return f"{text} Kiln needs attention for {' and '.join(failed)}." if failed else text


def to_install(settings: Settings, device: torch.device) -> list[Missing]:
    """What the backend that `auto` tries first lacks. This starts no compiler."""
    name = backends.LIKELIEST_FIRST[0]
    try:
        recipes = ladder(settings, name, device) if settings.mode == "on" else []
    except backends.UnsupportedError:
        return []
    lacks = [backends.backend(name).probe(device, recipe.name) for recipe in recipes]
    return lacks[0] if lacks and all(lacks) else []


def examine(settings: Settings, temp: Path, device: torch.device, name: str) -> Finding:
    """Never raises: a broken installation is what the doctor is there to find."""
    try:
        return _examine(settings, temp, device, name)
    except Exception as error:
        return Finding(name, "failed", f"{type(error).__name__}: {error}")


def _examine(settings: Settings, temp: Path, device: torch.device, name: str) -> Finding:
    backend = backends.backend(name)
    try:
        recipes = ladder(settings, name, device)
    except backends.UnsupportedError as error:
        return Finding(name, "unsupported", str(error))
    lacks = {recipe: backend.probe(device, recipe.name) for recipe in recipes}
    recipe = next((recipe for recipe in recipes if not lacks[recipe]), None)
    advice = backend.advice(device) if isinstance(backend, Advising) else []
    if recipe is None:
        needed = lacks[recipes[0]]
        return Finding(name, "missing", f"it needs {', '.join(lack.what for lack in needed)}", _fixes(needed))
    for_others = (
        replace(lack, what=f"{lack.what} for the recipe {each.name}") for each in recipes for lack in lacks[each]
    )
    fixes = _fixes([*for_others, *advice])

    task: BuildTask = {
        "request": _tiny_request(device),
        "dynamic": [[]],
        "backend": name,
        "recipe": recipe.name,
        "flags": list(recipe.flags),
        "target": settings.target,
        "cut": None,
    }
    if settings.target and recipe.builds_without_card:
        task["card"], task["request"]["device"] = typical_card(settings.target), "cuda:0"
    try:
        with WorkerProcess(setup_for(task, {"comfyui": None, "arguments": {}}), temp) as worker:
            answer = worker.run(task, _owner_limits(settings))
    except OSError as error:
        return Finding(name, "failed", f"no files could be written in {temp}: {error.strerror or error}")
    if problem := answer.cause or answer.record.get("declined"):
        return Finding(name, "failed", f"{answer.kind or 'compiler'} at the stage {answer.stage}: {problem}", fixes)
    done = f"built a test graph for {settings.target}" if settings.target else "built and ran a test graph"
    return Finding(name, "works", f"{done} with the recipe {recipe.name}", tuple(f"optional, {fix}" for fix in fixes))


def _fixes(missing: Sequence[Missing]) -> tuple[str, ...]:
    """Each fix once, on lines of its own, so that it can be copied."""
    by_fix: dict[str, list[str]] = {}
    for lack in dict.fromkeys(missing):
        by_fix.setdefault(lack.fix, []).append(lack.what)
    return tuple(f"{' and '.join(whats)}:\n{fix}" for fix, whats in by_fix.items())


def _owner_limits(settings: Settings) -> Limits:
    memory_bytes = int(settings.memory_gb * GB) if settings.memory_gb else automatic_memory_cap()
    return Limits(settings.timeout_s or DEFAULT_TIMEOUT_S, memory_bytes, settings.stall_s)


def _tiny_request(device: torch.device) -> Request:
    """A linear layer and an activation, so that both a library call and a generated kernel are needed."""

    def module(name: str, attributes: dict[str, object], **tables: list[object]) -> dict[str, object]:
        specs = {key: encode(value) for key, value in attributes.items()}
        return {"class": ("torch.nn", name), "attributes": specs, "tensors": [], "children": [], **tables}

    linear = module("Linear", {}, tensors=[("_parameters", "weight", True), ("_parameters", "bias", True)])
    return {
        "region": "Test",
        "device": str(device),
        "skeleton": module("Sequential", {}, children=[("0", linear), ("1", module("SiLU", {"inplace": False}))]),
        "call": encode(((torch.empty(0),), {}), []),
        "inputs": [([2, _WIDTH, _WIDTH], "float32")],
        "weights": [([_WIDTH, _WIDTH], "float32"), ([_WIDTH], "float32")],
        "options": {},
        "opaque_attention": False,
    }
