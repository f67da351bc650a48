"""What the commands share: finding ComfyUI and the settings, and how they answer."""

import argparse
import json
import os
import re
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from ..runtime.artifacts.cache import Cache
from ..runtime.folders import choose_temp_folder
from ..runtime.settings import Settings, load_settings

SUCCESS, FAILED, BAD_INPUT = 0, 1, 2
PACK_ROOT = Path(__file__).resolve().parents[1]


class CommandError(Exception):
    def __init__(self, message: str, code: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.code = code


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--comfyui", type=Path, metavar="DIR", help="ComfyUI's folder (default: COMFYUI_PATH, or nearby)"
    )
    add_json_argument(parser)


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dir", type=Path, metavar="DIR", help="the cache (default: the setting cache_dir)")
    add_common_arguments(parser)


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and progress to stderr")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun if number == 1 else re.sub('y$', 'ie', noun) + 's'}"


def is_comfyui(folder: Path) -> bool:
    return (folder / "main.py").is_file() and (folder / "comfy").is_dir()


class Context:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options

    @cached_property
    def comfyui(self) -> Path | None:
        if named := getattr(self._options, "comfyui", None) or os.environ.get("COMFYUI_PATH"):
            folder = Path(named).expanduser().absolute()
            if not is_comfyui(folder):
                raise CommandError(f"There is no ComfyUI in {folder}: it should hold main.py and comfy/.")
            return folder
        # The path as typed comes first, since a link in custom_nodes leads elsewhere.
        starts = (Path(sys.argv[0]).absolute(), PACK_ROOT, Path.cwd() / "ComfyUI")
        return next((folder for start in starts for folder in (start, *start.parents) if is_comfyui(folder)), None)

    def require_comfyui(self) -> Path:
        if self.comfyui is None:
            raise CommandError("ComfyUI was not found. Pass --comfyui DIR, or set COMFYUI_PATH.")
        return self.comfyui

    @property
    def home(self) -> Path | None:
        return self.comfyui / "user" / "__kiln" if self.comfyui else None

    @cached_property
    def settings(self) -> Settings:
        settings = load_settings(self.home)
        for problem in settings.problems:
            self.warn(problem)
        if named := getattr(self._options, "cache_dir", None):
            settings.cache_dir = named.expanduser().absolute()
        return settings

    @cached_property
    def temp(self) -> Path:
        return choose_temp_folder(self.settings)

    @cached_property
    def cache_folder(self) -> Path:
        if (folder := self.settings.cache_dir or self.home) is None:
            raise CommandError("The cache was not found. Pass --comfyui DIR, or set KILN_CACHE_DIR.")
        return folder

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.settings, self.home or self.cache_folder, self.temp)

    def say(self, text: str) -> None:
        """Progress, or a part of the answer for people."""
        print(text, file=sys.stderr if self._options.json else sys.stdout)

    def answer(self, data: dict[str, Any], text: str) -> None:
        print(json.dumps(data, indent=2, default=str) if self._options.json else text)

    def warn(self, message: str) -> None:
        print(f"kiln: {message}", file=sys.stderr)

    def fail(self, message: str) -> None:
        self.warn(message)
        if self._options.json:
            print(json.dumps({"error": message}))
