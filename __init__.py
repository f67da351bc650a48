"""Kiln: a ComfyUI node pack that compiles diffusion models in a supervised child process."""

from typing import Any

__version__ = "0.2.0"

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> Any:
    """Register the nodes and routes. Imports wait until here, since the command line runs without ComfyUI."""
    from .nodes import KilnExtension

    return KilnExtension()
