"""A server in miniature: supervisor.py SCRATCH_PARENT COMMAND... prints how the command ended."""

import sys
from pathlib import Path

from support.pack import import_pack


def main():
    import_pack()
    from comfyui_kiln.store import Scratch
    from comfyui_kiln.watchdog import Limits
    from support.supervised import run

    with Scratch(Path(sys.argv[1])) as scratch:
        print(run(sys.argv[2:], log_path=scratch.path / "log", limits=Limits(120, 2**32, 120)).kind)


if __name__ == "__main__":
    main()
