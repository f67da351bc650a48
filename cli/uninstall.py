"""`kiln uninstall COMFYUI_DIR`"""

import argparse

from .context import SUCCESS, CommandError, Context
from .install import add_arguments as add_arguments
from .install import is_link, link_path, remove_link


def run(options: argparse.Namespace, context: Context) -> int:
    link = link_path(options.folder)
    if is_link(link):
        remove_link(link)
        context.answer({"removed": link}, f"Removed {link}. The settings and the cache stay in user/__kiln.")
    elif link.exists():
        raise CommandError(f"{link} is a folder of its own, not a link that Kiln made, so it was left alone.")
    else:
        context.answer({"removed": None}, f"There is no link at {link}.")
    return SUCCESS
