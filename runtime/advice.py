"""Turns the `kiln` commands that advice names into ones that run as they stand. A clone has no such program."""

import re
from pathlib import Path

from ..system.commands import python_command

_PACK_ROOT = Path(__file__).resolve().parents[1]
_NAMED = re.compile(r"`kiln (retry|doctor)`")
_arguments: dict[str, tuple[str, Path]] = {}


def point_commands_at(comfyui: Path, cache: Path) -> None:
    """A new shell has neither this server's variables nor its flags."""
    _arguments.update(doctor=("--comfyui", comfyui), retry=("--cache-dir", cache))


def kiln_command(name: str, *arguments: object) -> str:
    return python_command(_PACK_ROOT, name, *_arguments.get(name, ()), *arguments)


def runnable(advice: str) -> str:
    """Done as it is shown, since stored advice travels to other machines."""
    return _NAMED.sub(lambda match: f"`{kiln_command(match[1])}`", advice)
