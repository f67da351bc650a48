"""Set up, then check style, types and imports, and run the tests. Other arguments go to pytest."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import under_wine
from bootstrap import NEWEST, enter_environment
from locations import GENERATED, PACK_ROOT

PACKAGE = "comfyui_kiln"
CARD_FOLDERS = ("tests/gpu", "tests/server")
# import-linter has no `python -m` entry, and its program is not on PATH.
LINT_IMPORTS = "from importlinter.cli import lint_imports_command; lint_imports_command()"


def run_tool(tool: str, *arguments: str, folder: Path = PACK_ROOT) -> bool:
    print(f"\n$ {' '.join([tool, *arguments])}", flush=True)
    entry = ["-c", LINT_IMPORTS] if tool == "lint-imports" else ["-m", tool]
    return subprocess.run([sys.executable, *entry, *arguments], cwd=folder).returncode == 0


def copy_sources(scratch: Path) -> None:
    """mypy and import-linter name a package after its folder, and the checkout's folder can have any name."""
    package = scratch / PACKAGE
    package.mkdir()
    for module in PACK_ROOT.glob("*.py"):
        shutil.copy2(module, package)
    for marker in PACK_ROOT.glob("*/__init__.py"):
        if marker.parent.name != "tests":
            shutil.copytree(marker.parent, package / marker.parent.name)
    for programs in ("scripts", "benchmarks"):
        shutil.copytree(PACK_ROOT / programs, scratch / programs)
    # mypy follows the benchmarks' import of it.
    shutil.copytree(PACK_ROOT / "tests" / "mock_card", scratch / "mock_card")
    shutil.copy2(PACK_ROOT / "pyproject.toml", scratch)


def check_sources() -> dict[str, bool]:
    passed = {
        "ruff check": run_tool("ruff", "check", "."),
        "ruff format": run_tool("ruff", "format", "--check", "."),
    }
    with tempfile.TemporaryDirectory() as scratch:
        copy_sources(copy := Path(scratch))
        cache = f"--cache-dir={GENERATED / 'mypy'}"
        passed["mypy"] = run_tool("mypy", cache, PACKAGE, "scripts", "benchmarks", folder=copy)
        passed["lint-imports"] = run_tool("lint-imports", "--no-cache", folder=copy)
    return passed


def torch_version(text: str) -> str:
    if text != NEWEST and not re.fullmatch(r"\d+\.\d+(\.\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a release such as 2.8 or 2.8.0, nor {NEWEST!r}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    elsewhere = parser.add_mutually_exclusive_group()
    elsewhere.add_argument(
        "--windows",
        action="store_true",
        help=f"run only tests, on Windows' Python under Wine; if none is named: {', '.join(under_wine.FOLDERS)}",
    )
    elsewhere.add_argument(
        "--torch",
        type=torch_version,
        metavar="VERSION",
        help=f"run only the tests, on this torch (2.8, 2.8.0 or {NEWEST}), in an environment of its own under .cache",
    )
    parser.add_argument(
        "--card",
        action="store_true",
        help=f"run only tests, with every server on a mock card; if none is named: {', '.join(CARD_FOLDERS)}",
    )
    options, for_pytest = parser.parse_known_args()
    if options.card and options.windows:
        parser.error("the mock card needs Linux, so --card cannot go with --windows")
    if options.card:
        for_pytest = ["--card", f"--override-ini=testpaths={' '.join(CARD_FOLDERS)}", *for_pytest]
    # Most of the time goes to starting servers and compilers, so two tests with a thread each beat one with two.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for_pytest = ["--numprocesses=2", "--dist=loadgroup", "--no-loadscope-reorder", *for_pytest]
    if options.windows:
        passed = {"pytest under Wine": under_wine.run_pytest(for_pytest)}
    else:
        enter_environment(torch=options.torch)
        # The types are written for the pinned torch.
        passed = {} if options.torch or options.card else check_sources()
        passed["pytest"] = run_tool("pytest", *for_pytest)
    if failed := [name for name, ok in passed.items() if not ok]:
        raise SystemExit(f"\nFailed: {', '.join(failed)}")
    print("\nAll checks passed.")


if __name__ == "__main__":
    main()
