"""`kiln doctor`"""

import argparse
import sys
from dataclasses import asdict

from .. import backends
from ..runtime.builds.reproducer import versions
from ..runtime.diagnostics.doctor import default_device, examine
from ..runtime.settings import DEFAULT, shown
from .context import FAILED, SUCCESS, Context, add_common_arguments
from .devices import usable_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=backends.NAMES, action="append", help="check only this one")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the first GPU, or else the CPU)")
    add_common_arguments(parser)


def run(options: argparse.Namespace, context: Context) -> int:
    """Fails if no backend works, or if one that is installed does not."""
    device = usable_device(options.device) if options.device else default_device()
    settings, temp = context.settings, context.temp
    context.say(f"{sys.executable}, on {device}")
    context.say(", ".join(f"{name} {version}" for name, version in versions().items()))
    for name, (value, origin) in settings.in_force().items():
        if origin != DEFAULT:
            context.say(f"{name} = {shown(value)} ({origin})")

    findings = []
    for name in options.backend or backends.NAMES:
        findings.append(finding := examine(settings, temp, device, name))
        context.say("\n    ".join([f"{name}: {finding.state}: {finding.detail}", *finding.fixes]))
    states = {finding.state for finding in findings}
    healthy = "works" in states and "failed" not in states
    data = {
        "device": str(device),
        "versions": versions(),
        "problems": settings.problems,
        "backends": [asdict(finding) for finding in findings],
    }
    context.answer(data, "Kiln can compile here." if healthy else "Kiln needs attention: see above.")
    return SUCCESS if healthy else FAILED
