"""Keeps the Triton IR of every cubin that a process makes, under the digest by which the driver knows the cubin."""

import functools
import os
from pathlib import Path

from . import driver


def ir_path(digest):
    return Path(os.environ["MOCK_CARD_TRITON_IR"], f"{digest:016x}.ttir")


def install(compiler):
    initialise = compiler.CompiledKernel.__init__

    @functools.wraps(initialise)
    def initialise_and_keep(kernel, *arguments, **keywords):
        initialise(kernel, *arguments, **keywords)
        _keep(ir_path(driver.cubin_digest(kernel.asm["cubin"])), kernel.asm["ttir"])

    compiler.CompiledKernel.__init__ = initialise_and_keep


def _keep(path, text):
    path.parent.mkdir(exist_ok=True)
    # Another process may be reading it.
    temporary = path.with_suffix(f".{os.getpid()}")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)
