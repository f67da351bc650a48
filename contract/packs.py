"""Names the modules of other node packs alike in the server and the worker, and tells which pack wrote some code.

ComfyUI imports a pack under a name made from its path. Between the two sides it is `kiln_packs.FOLDER`.
"""

import functools
import hashlib
import inspect
import os
import sys
import types
from pathlib import Path
from typing import Any

PREFIX = "kiln_packs"
MODEL_PACKAGES = ("comfy", "comfy_extras", "spandrel", "spandrel_extra_arches")
"""Those whose models ComfyUI runs."""
MODEL_CODE = tuple(f"{name}." for name in (*MODEL_PACKAGES, PREFIX))
"""How the names of the modules start that a block's own code can be in."""
SPAN_SCRATCH = ("weight_concat", "bias_concat")
"""Attributes that the layers of spandrel's SPAN work out anew in each call."""
_DOT = "_x_"

FOLDERS: list[str] = []
"""Those that hold packs. Each side fills it at its start."""


def _root_name(folder: str, pack: str) -> str:
    return os.path.join(folder, pack).replace(".", _DOT)


def is_pack_module(name: str) -> bool:
    return name.startswith(f"{PREFIX}.")


def pack_named_in(shared: str) -> str:
    return shared.split(".")[1].replace(_DOT, ".")


def shared_name(module: str) -> str:
    """A pack's `__init__` has none, as that is its start-up code, which the worker does not run."""
    root, _, rest = module.partition(".")
    if rest and any(root == _root_name(folder, os.path.basename(root)) for folder in FOLDERS):
        return f"{PREFIX}.{os.path.basename(root)}.{rest}"
    return module


def local_name(module: str) -> str:
    """The name in `sys.modules`."""
    if not is_pack_module(module) or PREFIX in sys.modules:
        return module
    _, pack, *rest = module.split(".")
    roots = (root for folder in FOLDERS if (root := _root_name(folder, pack)) in sys.modules)
    return ".".join([next(roots, f"{PREFIX}.{pack}"), *rest])


def offer_packs() -> None:
    """In the worker: each installed pack becomes an empty package, through which its modules can be imported."""
    sys.modules[PREFIX] = _package(PREFIX, [])
    for start in (start for folder in reversed(FOLDERS) for start in Path(folder).glob("*/__init__.py")):
        name = f"{PREFIX}.{start.parent.name.replace('.', _DOT)}"
        sys.modules[name] = _package(name, [str(start.parent)])


def _package(name: str, path: list[str]) -> types.ModuleType:
    package = types.ModuleType(name)
    package.__path__ = path
    return package


def source_digest(shared: str) -> str:
    """Of the file behind a pack's module. Empty if there is none."""
    pack, parts = pack_named_in(shared), shared.split(".")[2:]
    places = [Path(folder, pack, *parts) for folder in FOLDERS]
    files = (file for place in places for file in (place.with_suffix(".py"), place / "__init__.py") if file.is_file())
    return next((hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in files), "")


def pack_of(thing: Any) -> str | None:
    """The name of the pack that defines this function, class or object."""
    thing = thing.fget if isinstance(thing, property) else thing
    while isinstance(thing, functools.partial) or inspect.ismethod(thing):
        thing = thing.func if isinstance(thing, functools.partial) else thing.__func__
    if inspect.isfunction(thing):
        file = thing.__code__.co_filename
    else:
        cls = thing if inspect.isclass(thing) else type(thing)
        file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    inside = (file.removeprefix(folder + os.sep) for folder in FOLDERS if file.startswith(folder + os.sep))
    return next((Path(path).parts[0].removesuffix(".py") for path in inside), None)


def blame(thing: Any) -> str:
    """To follow a reason."""
    return f" ({pack})" if (pack := pack_of(thing)) else ""
