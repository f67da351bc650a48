"""Works out, once for each sampler run, what each backend can do on a device."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from .. import backends
from ..backends import Recipe
from ..watchdog import available_memory
from .attempt import FREE_MEMORY_SHARE
from .cache import GB
from .choices import AUTO, Choices
from .failure import Failure
from .ledger import Circumstances
from .settings import Settings, nearest
from .supply import Offer

if TYPE_CHECKING:
    from .engine import Engine

_EVERY_REGION = "The model"


def make_offers(engine: "Engine", choices: Choices, device: torch.device) -> list[Offer]:
    """The likeliest winner first."""
    names = backends.NAMES if choices.backend == AUTO else (choices.backend,)
    return [_offer(engine.settings, choices, name, device) for name in names]


def _offer(settings: Settings, choices: Choices, name: str, device: torch.device) -> Offer:
    backend = backends.backend(name)
    in_force = choices.in_force(settings)
    memory_gb = in_force["memory_gb"][0]
    circumstances = Circumstances(
        timeout_s=in_force["timeout_s"][0],
        stall_s=settings.stall_s,
        memory_bytes=int(memory_gb * GB or available_memory() * FREE_MEMORY_SHARE),
        memory_is_automatic=not memory_gb,
        toolchain=backend.toolchain(device),
    )
    try:
        recipes = ladder(settings, name, device)
        parts = {**backend.key_parts(device, settings.target), "flags": " ".join(settings.flags.get(name, ()))}
    except backends.UnsupportedError as error:
        failure = Failure("unavailable", name, _EVERY_REGION, "probe", str(error), "Choose auto as the backend.")
        return Offer(name, device, [], {}, circumstances, unavailable=failure)
    if name in settings.recipe:
        parts["recipe"] = settings.recipe[name]

    usable = [recipe for recipe in recipes if not backend.probe(device, recipe.name)]
    offer = Offer(name, device, usable, parts, circumstances, calls_back=recipes[0].calls_back)
    if usable:
        return offer
    missing = backend.probe(device, recipes[0].name)
    cause = f"this machine lacks {' and '.join(lack.what for lack in missing)}"
    advice = f"To install: {'; '.join(lack.fix for lack in missing)}"
    return replace(offer, unavailable=Failure("unavailable", name, _EVERY_REGION, "probe", cause, advice))


def ladder(settings: Settings, name: str, device: torch.device) -> list[Recipe]:
    """The backend's recipes under the owner's settings. Their flags stay off the last rung, which is the safe one."""
    recipes = list(backends.backend(name).recipes(device, settings.target))
    if wanted := settings.recipe.get(name):
        names = [recipe.name for recipe in recipes]
        if wanted not in names:
            raise backends.UnsupportedError(
                f'the setting recipe names "{wanted}", which it does not have; did you mean "{nearest(wanted, names)}"?'
            )
        recipes = [recipes[names.index(wanted)]]
    flagged = max(1, len(recipes) - 1)
    extra = tuple(settings.flags.get(name, ()))
    return [replace(recipe, flags=recipe.flags + extra) for recipe in recipes[:flagged]] + recipes[flagged:]
