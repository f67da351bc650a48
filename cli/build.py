"""`kiln build --target TARGET WORKFLOW.json`"""

import argparse
from collections.abc import Sequence

import torch

from .. import backends
from ..runtime.options import AUTO
from .context import CommandError, Context
from .warm import add_workflow_arguments, render_all
from .workflow_file import Graph, with_compute_dtype, with_widgets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workflow_arguments(parser, default_steps=1)
    parser.add_argument("--target", required=True, help="such as gfx942, sm_86 or vulkan")
    parser.add_argument(
        "--backend", choices=backends.NAMES, help="default: each that is installed and knows the target"
    )
    parser.add_argument("--dtype", choices=("fp16", "bf16", "fp32"), default="fp16", help="the model's (default: fp16)")


def run(options: argparse.Namespace, context: Context) -> int:
    """The workflow runs on the CPU, uncompiled, to learn what its regions are called with."""
    _require_target([options.backend] if options.backend else backends.LIKELIEST_FIRST, options.target)

    def adjust(graph: Graph) -> Graph:
        return with_widgets(with_compute_dtype(graph, options.dtype), backend=options.backend or AUTO)

    flags = ["--cpu", f"--{options.dtype}-unet", *options.comfyui_flags]
    # The default on NVIDIA's cards. Blocks with a mask, and the VAE's attention, are traced in another way without it.
    if options.target.startswith("sm_") and not any(flag.endswith("-attention") for flag in flags):
        flags.append("--use-pytorch-cross-attention")
    environment = {"KILN_MODE": "on", "KILN_TARGET": options.target}
    return render_all(options, context, flags, environment, builds=True, adjust=adjust)


def _require_target(names: Sequence[str], target: str) -> None:
    """One of these backends must know it."""
    refusals = []
    for name in names:
        try:
            backends.backend(name).recipes(torch.device("cpu"), target)
        except backends.UnsupportedError as error:
            refusals.append(str(error).rstrip("."))
    if len(refusals) == len(names):
        raise CommandError(f"{'. '.join(refusals)}.")
