"""`kiln install COMFYUI_DIR`"""

import argparse
import os
import sys
from pathlib import Path

from .context import PACK_ROOT, SUCCESS, CommandError, Context, add_json_argument, is_comfyui

_LINK_NAME = "comfyui-kiln"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="COMFYUI_DIR", help="the folder that holds custom_nodes")
    add_json_argument(parser)


def link_path(folder: Path) -> Path:
    folder = folder.expanduser().absolute()
    # ComfyUI's desktop app keeps custom_nodes apart from its code.
    if not (is_comfyui(folder) or (folder / "custom_nodes").is_dir()):
        raise CommandError(f"{folder} is not ComfyUI's folder: it holds neither main.py nor custom_nodes.")
    return folder / "custom_nodes" / _LINK_NAME


def is_link(path: Path) -> bool:
    """A symbolic link or a Windows junction."""
    try:
        os.readlink(path)
    except (OSError, ValueError):
        return False
    return True


def remove_link(path: Path) -> None:
    if sys.platform == "win32":
        path.rmdir()
    else:
        path.unlink()


def _is_loaded_copy(path: Path) -> bool:
    is_kiln = all(os.path.isfile(path / package / "__init__.py") for package in ("watchdog", "backends", "contract"))
    return is_kiln and not path.name.endswith(".disabled")


def run(options: argparse.Namespace, context: Context) -> int:
    link = link_path(options.folder)
    link.parent.mkdir(exist_ok=True)
    # ComfyUI would load each copy, and their routes would clash.
    for copy in filter(_is_loaded_copy, link.parent.iterdir()):
        if copy.resolve() == PACK_ROOT:
            context.answer({"link": copy, "target": PACK_ROOT}, f"This Kiln is already installed as {copy}.")
            return SUCCESS
        if not (copy == link and is_link(link)):
            raise CommandError(f"Another Kiln is installed as {copy}. Move it away to install this one.")
    if is_link(link):
        remove_link(link)
    elif link.exists():
        raise CommandError(f"{link} is in the way, and is not a link that Kiln made. Move it away.")
    if sys.platform == "win32":
        import _winapi

        # A symbolic link would need administrator rights.
        _winapi.CreateJunction(str(PACK_ROOT), str(link))
    else:
        link.symlink_to(PACK_ROOT, target_is_directory=True)
    context.answer({"link": link, "target": PACK_ROOT}, f"Linked {link} to {PACK_ROOT}. Restart ComfyUI.")
    return SUCCESS
