"""ComfyUI inside the worker, imported with the server's arguments."""

import sys

from ..contract.messages import Setup


def start(setup: Setup) -> None:
    if setup["comfyui"] is None:
        return
    sys.path.insert(0, setup["comfyui"])
    from comfy import cli_args

    arguments = dict(setup["arguments"])
    arguments["fast"] = {cli_args.PerformanceFeature(name) for name in arguments.get("fast", ())}
    vars(cli_args.args).update(arguments)
    import comfy.ldm.modules.attention  # noqa: F401 - an import that fails here costs one failure, not one per region
