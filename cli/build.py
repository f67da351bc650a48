"""`kiln build --target TARGET WORKFLOW.json`"""

import argparse

import torch

from .. import backends
from .context import CommandError, Context
from .warm import add_workflow_arguments, render_all
from .workflow_file import read_workflow, with_compute_dtype, with_widgets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workflow_arguments(parser, default_steps=1)
    parser.add_argument("--target", required=True, help="such as gfx942, sm_86 or vulkan")
    parser.add_argument("--backend", choices=backends.NAMES, default="iree", help="default: iree")
    parser.add_argument("--dtype", choices=("fp16", "bf16", "fp32"), default="fp16", help="the model's (default: fp16)")


def run(options: argparse.Namespace, context: Context) -> int:
    """The workflow runs on the CPU, uncompiled, to learn what its regions are called with."""
    try:
        backends.backend(options.backend).recipes(torch.device("cpu"), options.target)
    except backends.UnsupportedError as error:
        raise CommandError(str(error)) from error
    graph = with_widgets(with_compute_dtype(read_workflow(options.workflow), options.dtype), backend=options.backend)
    flags = ["--cpu", f"--{options.dtype}-unet", *options.comfyui_flags]
    environment = {"KILN_MODE": "on", "KILN_TARGET": options.target}
    return render_all(options, context, graph, flags, environment, builds=True)
