"""The compilers Kiln can use. Each lives in one folder: `backend.py` for the server, `build.py` for the worker."""

import importlib
from typing import TYPE_CHECKING

from .interface import Backend, Build, Builder, Drafting, Handle, Missing, Program, Recipe, UnsupportedError

if TYPE_CHECKING:
    import torch

NAMES = ("inductor", "iree", "tensorrt")
LIKELIEST_FIRST = ("inductor", "iree")
"""The backends that `auto` tries, in order. TensorRT has never run on a card, so it must be chosen by name."""

__all__ = [
    "LIKELIEST_FIRST",
    "NAMES",
    "Backend",
    "Build",
    "Builder",
    "Handle",
    "Missing",
    "Program",
    "Recipe",
    "UnsupportedError",
    "backend",
    "builder",
    "calls_back",
    "draft",
    "recipe_names",
]


def backend(name: str) -> Backend:
    """The half of a backend that is safe to import in the server."""
    found: Backend = importlib.import_module(f".{name}.backend", __name__).BACKEND
    return found


def draft(name: str, device: "torch.device") -> Recipe | None:
    found = backend(name)
    return found.draft(device) if isinstance(found, Drafting) else None


def recipe_names(name: str) -> list[str]:
    """Of the recipes that the backend has for any device."""
    return list(dict.fromkeys(recipe.name for recipe in _all_recipes(name)))


def calls_back(name: str) -> bool:
    """Whether its artifacts can call Python and torch's own kernels. A process that sees no card may ask too."""
    return any(recipe.calls_back for recipe in _all_recipes(name))


def _all_recipes(name: str) -> list[Recipe]:
    ladders = importlib.import_module(f".{name}.backend", __name__).LADDERS
    return [recipe for recipes in ladders.values() for recipe in recipes]


def builder(name: str) -> Builder:
    """The half of a backend that runs a compiler. Only the worker may call this."""
    found: Builder = importlib.import_module(f".{name}.build", __name__).build
    return found
