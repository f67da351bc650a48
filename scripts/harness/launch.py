"""Lays out a server's folder and starts ComfyUI in it, so that nothing is written into the install."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from locations import BYTECODE, PACK_ROOT, comfyui_path

from .seeded import SUBFOLDERS

HOST = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def install_packs(folder: Path, *, kiln: bool, extra_packs: Sequence[Path]) -> None:
    """Leave exactly these packs in `custom_nodes`. An extra pack is a folder or a single file."""
    packs = {"harness_nodes": Path(__file__).parent / "node_pack", **{pack.name: pack for pack in extra_packs}}
    if kiln:
        packs["comfyui-kiln"] = PACK_ROOT
    custom_nodes = folder / "custom_nodes"
    if custom_nodes.exists():
        shutil.rmtree(custom_nodes)  # Removes links without following them.
    custom_nodes.mkdir(parents=True)
    for name, pack in packs.items():
        _link(pack.resolve(), custom_nodes / name)


def start_comfyui(
    python: Sequence[str],
    folder: Path,
    port: int,
    models: Path,
    flags: Sequence[str],
    env: Mapping[str, str],
    log: Path,
) -> subprocess.Popen[bytes]:
    command = [*python, str(comfyui_path() / "main.py"), "--listen", HOST, "--port", str(port)]
    command += [*_folder_flags(folder, models), "--disable-api-nodes", "--disable-auto-launch"]
    # A file and not a pipe, which would block the server once full.
    with log.open("wb") as output:
        return subprocess.Popen(
            [*command, *flags],
            cwd=folder,
            env={**_inherited_environment(), **env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )


def _folder_flags(folder: Path, models: Path) -> list[str]:
    for subfolder in SUBFOLDERS.values():
        (models / subfolder).mkdir(parents=True, exist_ok=True)
    # JSON is YAML too.
    model_paths = folder / "model_paths.yaml"
    model_paths.write_text(json.dumps({"seeded": {name: str(models / name) for name in SUBFOLDERS.values()}}))
    flags = ["--base-directory", str(folder), "--extra-model-paths-config", str(model_paths)]
    # The database does not follow the base directory.
    flags += ["--database-url", "sqlite:///:memory:"]
    if importlib.util.find_spec("comfyui_frontend_package") is None:
        # ComfyUI refuses to start without some front end, and an empty one will do.
        (folder / "front_end").mkdir(exist_ok=True)
        flags += ["--front-end-root", str(folder / "front_end")]
    return flags


def _inherited_environment() -> dict[str, str]:
    # The developer's own Kiln cache would make a cold start warm.
    dropped = {"KILN_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"}
    return {
        **{name: value for name, value in os.environ.items() if name not in dropped},
        # Bytecode takes seconds off each start, but must not land in the install.
        "PYTHONPYCACHEPREFIX": str(BYTECODE),
        "HARNESS_PACK_ROOT": str(PACK_ROOT),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
    }


def _link(target: Path, link: Path) -> None:
    if target.is_file():
        shutil.copy(target, link)
    elif sys.platform == "win32":
        # A symbolic link would need administrator rights, and Wine has no junctions.
        shutil.copytree(target, link, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "docs"))
    else:
        link.symlink_to(target)
