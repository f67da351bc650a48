"""Wine 10 or later: the machine's own, or else Debian 13's, unpacked into a folder without being installed."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_OLDEST = 10
_SUITE = "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# Enough for programs without a window or sound, and for patchelf.
_PACKAGES = ("wine64", "libwine", "libz-mingw-w64", "libc6", "libunwind8", "liblzma5")
_PACKAGES_FOR_PATCHING = ("patchelf", "libstdc++6", "libgcc-s1")


@dataclass(frozen=True)
class Wine:
    loader: str
    server: str
    zlib: Path | None = None
    """Debian's user32 needs it, and Python looks for a module's libraries only in the system's folder."""

    @contextmanager
    def running(self, prefix: Path, environment: Mapping[str, str]) -> Iterator[None]:
        """Keep the prefix's server up, and afterwards end it with every program that it still has."""
        prefix.mkdir(parents=True, exist_ok=True)
        if subprocess.run([self.server, "--persistent"], env=environment).returncode:
            raise SystemExit(f"Wine's server did not start. Is another run using {prefix}?")
        try:
            # Wine's services start here. Started by a test, they would hold its pipes open.
            subprocess.run([self.loader, "wineboot"], env=environment, stdin=subprocess.DEVNULL, check=True)
            if self.zlib is not None:
                shutil.copy(self.zlib, prefix / "drive_c" / "windows" / "system32")
            yield
        finally:
            subprocess.run([self.server, "--kill"], env=environment)
            subprocess.run([self.server, "--wait"], env=environment)

    def run(self, command: Sequence[str], environment: Mapping[str, str], folder: Path) -> int:
        """Through a pipe, so that the output is the same in a terminal and in a log."""
        with subprocess.Popen(
            [self.loader, *command],
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        ) as program:
            assert program.stdout is not None
            while output := program.stdout.read(4096):
                sys.stdout.buffer.write(output)
                sys.stdout.flush()
        return program.returncode


def find_wine(folder: Path) -> Wine:
    loader, server = shutil.which("wine"), shutil.which("wineserver")
    if loader and server:
        version = re.match(r"wine-(\d+)", subprocess.check_output([loader, "--version"], text=True))
        if version and int(version[1]) >= _OLDEST:
            return Wine(loader, server)
    programs = folder / "usr" / "lib" / "wine"
    zlib = folder / "usr" / "x86_64-w64-mingw32" / "lib" / "zlib1.dll"
    wine = Wine(str(programs / "wine64"), str(programs / "wineserver64"), zlib)
    # The programs hold the folder's path, so a checkout that has moved starts again.
    record = folder / "unpacked in"
    if not (record.is_file() and record.read_bytes() == bytes(folder)):
        print(f"Unpacking Debian's Wine into {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        _unpack(folder)
        _relocate(wine, folder)
        record.write_bytes(bytes(folder))
    return wine


def _unpack(folder: Path) -> None:
    """apt keeps its lists in a temporary folder, so the system's own stay as they are."""
    source = f"deb [arch=amd64 signed-by={_KEYRING}] {_debian_mirror()} {_SUITE} main\n"
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        (scratch / "lists" / "partial").mkdir(parents=True)
        (scratch / "status").touch()
        (scratch / "sources.list").write_text(source)
        options = {
            "Dir::State": scratch,
            "Dir::State::status": scratch / "status",
            "Dir::Cache": scratch,
            "Dir::Etc::sourcelist": scratch / "sources.list",
            "Dir::Etc::sourceparts": "-",
        }
        apt = ["apt-get", "-qq", *(f"-o{option}={value}" for option, value in options.items())]
        subprocess.run([*apt, "update", "--error-on=any"], check=True)
        subprocess.run([*apt, "download", *_PACKAGES, *_PACKAGES_FOR_PATCHING], cwd=scratch, check=True)
        for package in scratch.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)


def _debian_mirror() -> str:
    if shutil.which("apt-get"):
        ask = ["apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)", "Component: main"]
        for line in subprocess.check_output(ask, text=True).splitlines():
            release, _, address = line.partition(" ")
            if release in ("bullseye", "bookworm", _SUITE, "stable", "oldstable"):
                return address
    raise FileNotFoundError(f"PATH has no Wine {_OLDEST} or later, and apt knows no Debian mirror to get one from.")


def _relocate(wine: Wine, folder: Path) -> None:
    """Give the programs the loader and libraries that came with them, which are newer than the system's."""
    libraries = folder / "usr" / "lib" / "x86_64-linux-gnu"
    loader = str(libraries / "ld-linux-x86-64.so.2")
    patchelf = [loader, "--library-path", str(libraries), str(folder / "usr" / "bin" / "patchelf")]
    for program in (wine.loader, wine.server):
        subprocess.run([*patchelf, "--set-interpreter", loader, program], check=True)
        # Unlike a RUNPATH, an RPATH also holds for the libraries that the program loads.
        subprocess.run([*patchelf, "--force-rpath", "--set-rpath", str(libraries), program], check=True)
    # Debian's server looks for its tables one level too deep, and otherwise in the system's folder.
    (folder / "usr" / "share" / "wine" / "wine").symlink_to(".")
    shutil.copy(str(wine.zlib), libraries / "wine" / "x86_64-windows")
