"""`kiln retry`"""

import argparse
import os

from ..runtime.artifacts.history import History
from .context import SUCCESS, Context, add_cache_arguments, counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cache_arguments(parser)


def run(options: argparse.Namespace, context: Context) -> int:
    history = History(context.cache)
    count = history.forget_failures()
    history.announce_retry(os.urandom(8).hex())
    context.answer(
        {"forgotten": count},
        f"Forgot {counted(count, 'failure')} in {context.cache.own.root}. The next run tries again.",
    )
    return SUCCESS
