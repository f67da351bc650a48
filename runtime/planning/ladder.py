"""A backend's recipes, as the owner's settings shape them."""

from dataclasses import replace

import torch

from ... import backends
from ...backends import Recipe
from ..settings import Settings, nearest


def ladder(settings: Settings, name: str, device: torch.device) -> list[Recipe]:
    """The owner's flags stay off the last recipe, which is the safe one. Raises UnsupportedError."""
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
