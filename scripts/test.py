"""Set up, then check style and types and run the tests: python scripts/test.py [pytest arguments]"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bootstrap import enter_environment
from locations import GENERATED, PACK_ROOT


def run_tool(*arguments: str, folder: Path = PACK_ROOT) -> bool:
    print(f"\n$ {' '.join(arguments)}", flush=True)
    return subprocess.run([sys.executable, "-m", *arguments], cwd=folder).returncode == 0


def check_types() -> bool:
    """Run mypy on a copy: it names a package after its folder, and the checkout's folder can have any name."""
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "comfyui_kiln")
        package.mkdir()
        for module in PACK_ROOT.glob("*.py"):
            shutil.copy2(module, package)
        for marker in PACK_ROOT.glob("*/__init__.py"):
            if marker.parent.name != "tests":
                shutil.copytree(marker.parent, package / marker.parent.name)
        for programs in ("scripts", "benchmarks"):
            shutil.copytree(PACK_ROOT / programs, Path(scratch, programs))
        shutil.copy2(PACK_ROOT / "pyproject.toml", scratch)
        cache = f"--cache-dir={GENERATED / 'mypy'}"
        return run_tool("mypy", cache, package.name, "scripts", "benchmarks", folder=Path(scratch))


def main() -> None:
    enter_environment()
    # Most of the time goes to starting servers and compilers, so two tests with a thread each beat one with two.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    passed = {
        "ruff check": run_tool("ruff", "check", "."),
        "ruff format": run_tool("ruff", "format", "--check", "."),
        "mypy": check_types(),
        "pytest": run_tool("pytest", "--numprocesses=2", "--dist=loadgroup", *sys.argv[1:]),
    }
    if failed := [name for name, ok in passed.items() if not ok]:
        raise SystemExit(f"\nFailed: {', '.join(failed)}")
    print("\nAll checks passed.")


if __name__ == "__main__":
    main()
