"""Works out, once for each sampler run, what each backend can do on a device."""

from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch

from ... import backends
from ...backends import Missing, Recipe
from ...contract.card import Card, describe_card, typical_card
from ..artifacts.cache import GB
from ..artifacts.history import Circumstances
from ..builds.worker_process import automatic_memory_cap
from ..failure import Failure
from ..options import AUTO, NodeOptions
from ..settings import Settings
from .ladder import ladder

_EVERY_REGION = "The model"


@runtime_checkable
class _Tuning(Protocol):
    def probe_tuning(self) -> list[Missing]:
        """What a backend needs for its recipes' `tuning` flags, beyond what `probe` looks for."""


@dataclass(frozen=True)
class BackendConfig:
    """A backend on one device, as it stands for one sampler run."""

    name: str
    device: torch.device
    recipes: list[Recipe]
    """Those that can be built here, with the owner's flags."""
    key_parts: dict[str, str]
    circumstances: Circumstances
    shapes: str
    target: str | None
    calls_back: bool = False
    unavailable: Failure | None = None
    """Why nothing can be built. What the cache holds may still run."""
    card: Card | None = None
    """What the recipes that can build without the card are told of it. None if all are to build on the device."""
    missing: tuple[Missing, ...] = ()
    """What would have to be installed for it not to be `unavailable`."""


def backend_configs(settings: Settings, node: NodeOptions, device: torch.device) -> list[BackendConfig]:
    """The likeliest winner first."""
    names = backends.LIKELIEST_FIRST if node.backend == AUTO else (node.backend,)
    return [_config(settings, node, name, device) for name in names]


def card_device(device: torch.device) -> torch.device:
    """The one that fake tensors claim to be on, for a call on `device`."""
    return device if device.type == "cuda" else torch.device("cuda", 0)


def _described_card(settings: Settings, device: torch.device, *, is_tuned: bool) -> Card | None:
    if settings.target:
        return typical_card(settings.target)
    # Tuning times kernels. An older torch opens the device even to slice a fake tensor.
    if settings.build_on_card or is_tuned or not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        return None
    return describe_card(device)


def _config(settings: Settings, node: NodeOptions, name: str, device: torch.device) -> BackendConfig:
    backend = backends.backend(name)
    in_force = node.in_force(settings)
    memory_gb, shapes = in_force["memory_gb"][0], in_force["shapes"][0]
    circumstances = Circumstances(
        timeout_s=in_force["timeout_s"][0],
        stall_s=settings.stall_s,
        memory_bytes=int(memory_gb * GB or automatic_memory_cap()),
        memory_is_automatic=not memory_gb,
        toolchain=backend.toolchain(device),
    )
    try:
        recipes = ladder(settings, name, device)
        tuning = [flag for recipe in recipes for flag in recipe.tuning if in_force["effort"][0] == "high"]
        if tuning:
            # The owner's flags come last, and so they count.
            recipes = [replace(recipe, flags=recipe.tuning + recipe.flags) for recipe in recipes]
        flags = " ".join([*tuning, *settings.flags.get(name, ())])
        parts = {**backend.key_parts(device, settings.target), "flags": flags, "precision": in_force["precision"][0]}
    except backends.UnsupportedError as error:
        failure = Failure("unavailable", name, _EVERY_REGION, "probe", str(error), "Choose auto as the backend.")
        return BackendConfig(name, device, [], {}, circumstances, shapes, settings.target, unavailable=failure)
    if name in settings.recipe:
        parts["recipe"] = settings.recipe[name]

    card = _described_card(settings, device, is_tuned=bool(tuning)) if recipes[0].builds_without_card else None
    built_for = card_device(device) if card else device
    for_tuning = backend.probe_tuning() if tuning and isinstance(backend, _Tuning) else []
    usable = [recipe for recipe in recipes if not (for_tuning or backend.probe(built_for, recipe.name))]
    config = BackendConfig(
        name, device, usable, parts, circumstances, shapes, settings.target, recipes[0].calls_back, card=card
    )
    if usable:
        return config
    missing = (*backend.probe(built_for, recipes[0].name), *for_tuning)
    cause = f"this machine lacks {' and '.join(lack.what for lack in missing)}"
    advice = "\n".join(["To install:", *dict.fromkeys(lack.fix for lack in missing)])
    failure = Failure("unavailable", name, _EVERY_REGION, "probe", cause, advice)
    return replace(config, unavailable=failure, missing=missing)
