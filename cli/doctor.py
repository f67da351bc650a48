"""`kiln doctor`"""

import argparse
import sys
from dataclasses import asdict

from .. import backends
from ..runtime.builds.reproducer import versions
from ..runtime.diagnostics.doctor import default_device, describe_device, examine, verdict
from ..runtime.settings import DEFAULT, shown
from .context import FAILED, SUCCESS, Context, add_common_arguments
from .devices import usable_device

_NO_GPU = "This torch sees no GPU, so ComfyUI can only use the CPU. If you have one, check torch's build."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=backends.NAMES, action="append", help="check only this one")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the one that ComfyUI takes)")
    add_common_arguments(parser)


def run(options: argparse.Namespace, context: Context) -> int:
    """Fails if no backend works, or if one that is installed does not."""
    device = usable_device(options.device) if options.device else default_device()
    settings, temp = context.settings, context.temp
    context.say(f"{sys.executable}, on {describe_device(device)}")
    if not options.device:
        context.say(_NO_GPU if device.type == "cpu" else "ComfyUI will use this device, unless a flag names another.")
    context.say(", ".join(f"{name} {version}" for name, version in versions().items()))
    for name, (value, origin) in settings.in_force().items():
        if origin != DEFAULT:
            context.say(f"{name} = {shown(value)} ({origin})")

    findings = []
    for name in options.backend or backends.NAMES:
        findings.append(finding := examine(settings, temp, device, name))
        context.say(f"{name}: {finding.state}: {finding.detail}")
        for fix in finding.fixes:
            context.say("  " + fix.replace("\n", "\n    "))
    states = {finding.state for finding in findings}
    healthy = "works" in states and "failed" not in states
    data = {
        "device": str(device),
        "verdict": verdict(device, findings),
        "versions": versions(),
        "problems": settings.problems,
        "backends": [asdict(finding) for finding in findings],
    }
    context.answer(data, verdict(device, findings))
    return SUCCESS if healthy else FAILED
