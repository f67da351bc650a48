"""The support table: one row for each model family, three columns for each backend."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .families import (
    FAMILIES,
    KNOWN_MISSES,
    LARGEST_ERROR,
    LEAST_FLOP_SHARE,
    FamilyMissingError,
    Support,
    measure_family,
)
from .hardware import hardware_name
from .server import ComfyServer

COLUMNS = ("FLOPs", "error", "late builds")


def print_support_table(backends: Sequence[str], families: Sequence[str] | None) -> None:
    if unknown := set(families or ()) - set(FAMILIES):
        raise SystemExit(f"There is no family {min(unknown)!r}. Choose from: {', '.join(FAMILIES)}.")
    missed: list[str] = []
    with tempfile.TemporaryDirectory() as folder, ComfyServer(Path(folder), flags=["--fp32-unet"]) as server:
        server.post("/harness/keep_worker")
        version = server.get("/system_stats")["system"]["comfyui_version"]
        print(f"ComfyUI {version} on {hardware_name()}\n")
        _print_row(["Family", *(f"{backend} {column}" for backend in backends for column in COLUMNS)])
        _print_row(["---"] * (1 + len(COLUMNS) * len(backends)))
        for family in families or FAMILIES:
            try:
                measured = {backend: measure_family(server, family, backend) for backend in backends}
            except FamilyMissingError as reason:
                _print_row([family, str(reason)])
                continue
            _print_row([family, *(cell for support in measured.values() for cell in _cells(support))])
            for name, found in measured.items():
                if not (found.is_right if family in KNOWN_MISSES else found.holds):
                    missed.append(f"{family} with {name}:\n{found.report}")
    if missed:
        limits = f"at least {LEAST_FLOP_SHARE:.0%} of the FLOPs compiled and an error of at most {LARGEST_ERROR:g}"
        raise SystemExit(
            "\n\n".join([f"\nA row needs {limits} at each size, and no build at the last. These miss:", *missed])
        )


def _cells(support: Support) -> list[str]:
    # Rounded down, so that 100% means all.
    return [f"{math.floor(1000 * support.flop_share) / 1000:.1%}", f"{support.error:.0e}", str(support.late_builds)]


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
