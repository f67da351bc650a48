"""Where scratch files go."""

import os
import re
import tempfile
from pathlib import Path

from .settings import Settings

# Compilers' drivers split their command lines at spaces and quotes, and MSVC reads them in the ANSI code page.
_SAFE_PATH = re.compile(r"[A-Za-z0-9_.~:/\\-]+" if os.name == "nt" else r"[A-Za-z0-9_./-]+")


def _system_folders() -> list[Path]:
    if os.name == "nt":
        return [Path(os.environ.get("PROGRAMDATA", "C:/ProgramData"), "kiln-temp")]
    return [Path("/tmp"), Path("/var/tmp")]


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return True
    except OSError:
        return False


def choose_temp_folder(settings: Settings) -> Path:
    """The owner's folder or the system's, unless compilers could not work in it. The settings record the choice."""
    wanted = settings.temp_dir or Path(tempfile.gettempdir())
    candidates = (wanted, Path(tempfile.gettempdir()), *_system_folders())
    chosen = next((path for path in candidates if _SAFE_PATH.fullmatch(str(path)) and _is_writable(path)), wanted)
    if chosen != wanted:
        why = "cannot be written" if _SAFE_PATH.fullmatch(str(wanted)) else "has a name that compilers trip over"
        settings.origins["temp_dir"] = f"chosen by Kiln, as {wanted} {why}"
    settings.temp_dir = chosen
    return chosen
