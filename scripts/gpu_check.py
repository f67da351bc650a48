"""Runs the GPU tests, and times eager, TorchCompileModel and Kiln on random models. Prints one Markdown table."""

import argparse
import importlib.util
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The Python of ComfyUI's portable build leaves a script's folder off the path.
sys.path.insert(0, str(Path(__file__).resolve().parent))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

from bootstrap import enter_environment
from cases import PUBLISHED
from locations import GENERATED, PACK_ROOT, comfyui_path

# Only a Python that runs ComfyUI has all of these.
NEEDED = ("torch", "torchsde", "aiohttp", "numpy", "psutil", "safetensors")
PARTS = ("tests", *PUBLISHED)
MOCK_CARD_MB = 3072


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretend", action="store_true", help="run tiny models on the mock card, to test the check")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="leave out the other parts")
    parser.add_argument("--minutes", type=float, default=8, help="the deadline (default: 8)")
    parser.add_argument("--out", type=Path, default=GENERATED / "gpu-check", help="the folder for the table and logs")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.minutes >= 1:
        parser.error("--minutes must be 1 or more")
    return arguments


def is_ready() -> bool:
    """Whether this interpreter will do as it is, which needs no network."""
    if PACK_ROOT.parent.name == "custom_nodes" and (PACK_ROOT.parents[1] / "main.py").is_file():
        os.environ.setdefault("COMFYUI_PATH", str(PACK_ROOT.parents[1]))
    try:
        comfyui_path()
    except FileNotFoundError:
        return False
    return not os.environ.get("KILN_PYTHON") and all(map(importlib.util.find_spec, NEEDED))


def run_part(description: str, folder: Path) -> None:
    from card_check.timing import Timing, run_timing

    try:
        run_timing(Timing(**json.loads(description)), folder)
    except Exception as error:
        # The table shows the last line, and a server's error ends with its log.
        sys.excepthook(type(error), error, error.__traceback__)
        raise SystemExit(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}") from error


def run_on_mock_card() -> int:
    """Runs this command again, with one mock card for all of its processes. Returns the exit code."""
    from mocked import MockCard, missing_requirement

    if reason := missing_requirement():
        raise SystemExit(f"Cannot pretend: {reason}.")
    with tempfile.TemporaryDirectory(prefix="kiln-card-") as folder:
        card = MockCard(Path(folder), size_mb=MOCK_CARD_MB)
        # It is set up already, and must not leave the card for another Python.
        environment = {name: value for name, value in os.environ.items() if name != "KILN_PYTHON"}
        with subprocess.Popen([*card.python, *sys.argv], env=environment) as check:
            # The check must end its own parts. Ctrl+C reaches it directly.
            signal.signal(signal.SIGTERM, lambda *_: check.terminate())
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        for violation in card.violations():
            print(f"A rule of the mock card was broken: {violation}", file=sys.stderr)
        return 1 if card.violations() else check.returncode


def main() -> None:
    arguments = parse_arguments()
    if arguments.part:
        run_part(arguments.part, arguments.out)
        return
    if not is_ready():
        enter_environment()
    started = time.monotonic()
    if arguments.pretend and "MOCK_CARD" not in os.environ:
        sys.exit(run_on_mock_card())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    from card_check.check import run_check

    sys.exit(run_check(arguments.only, arguments.out, started, 60 * arguments.minutes, pretend=arguments.pretend))


if __name__ == "__main__":
    main()
