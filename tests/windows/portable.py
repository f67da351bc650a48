"""A ComfyUI laid out and started as the portable build for Windows is."""

import shutil
import sys
from pathlib import Path

from locations import BYTECODE
from support.commands import kiln_command
from support.servers import start_server


class Portable:
    """Its Python has no headers, and a `._pth` file makes it ignore the environment and the script's folder."""

    def __init__(self, parent, comfyui):
        self.folder = parent / "ComfyUI für Windows"
        self.temp = self.folder / "Temp"
        self._embedded = embedded = self.folder / "python_embeded"
        embedded.mkdir(parents=True)
        base = Path(sys.base_prefix)
        # conda keeps some of Python's libraries apart.
        for file in (base / "python.exe", *base.glob("Library/bin/*.dll"), *base.glob("*.dll")):
            shutil.copy(file, embedded)
        packages = Path(sys.prefix, "Lib", "site-packages")
        search_path = "\n".join(map(str, (comfyui, ".", base / "Lib", base / "DLLs", packages, "import site")))
        (embedded / f"python3{sys.version_info.minor}._pth").write_text(search_path, encoding="utf-8")
        shutil.copy(Path(__file__).with_name("failing_compiler.py"), embedded)
        start_up = f"import sys, failing_compiler\nsys.pycache_prefix = {str(BYTECODE)!a}\nfailing_compiler.install()\n"
        (embedded / "sitecustomize.py").write_text(start_up)
        self.python = [str(embedded / "python.exe"), "-s"]
        self.set_fault("")

    def start(self):
        flags = ["--windows-standalone-build"]
        return start_server(self.folder / "ComfyUI", flags=flags, env={"KILN_TEMP_DIR": self.temp}, python=self.python)

    def kiln(self, *arguments):
        return kiln_command(*arguments, python=self.python)

    def set_fault(self, fault):
        (self._embedded / "fault").write_text(fault)
        (self._embedded / "hanging").write_text("")

    def hanging(self):
        """The ids of hanging compilers and their helpers."""
        return [int(pid) for pid in (self._embedded / "hanging").read_text().split()]
