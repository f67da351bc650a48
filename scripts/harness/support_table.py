"""The support table: one row for each model family, three columns for each backend."""

import contextlib
import math
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from .engines import DTYPES, HEAVY_IN_LONE_LAYERS, ROWS, TARGET, build_row, building_server
from .families import (
    FAMILIES,
    KNOWN_MISSES,
    LARGEST_ERROR,
    LEAST_FLOP_SHARE,
    FamilyMissingError,
    Support,
    is_known_miss,
    measure_family,
)
from .hardware import hardware_name
from .server import ComfyServer

COLUMNS = ("FLOPs", "error", "late builds")
ENGINE_COLUMNS = ("FLOPs built", "failed builds")


def print_support_table(backends: Sequence[str], families: Sequence[str] | None) -> None:
    _require_known(families, FAMILIES)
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
                if not (found.is_right if is_known_miss(family, name) else found.holds):
                    missed.append(f"{family} with {name}:\n{found.report}")
    if missed:
        limits = f"at least {LEAST_FLOP_SHARE:.0%} of the FLOPs compiled and an error of at most {LARGEST_ERROR:g}"
        raise SystemExit(
            "\n\n".join([f"\nA row needs {limits} at each size, and no build at the last. These miss:", *missed])
        )


def print_engine_table(rows: Sequence[str] | None) -> None:
    """TensorRT's engines are only built, so this needs no card and shows no error."""
    _require_known(rows, ROWS)
    missed: list[str] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        servers = {dtype: stack.enter_context(building_server(Path(folder, dtype), dtype)) for dtype in DTYPES}
        for server in servers.values():
            server.post("/harness/keep_worker")
        print(f"ComfyUI {server.get('/system_stats')['system']['comfyui_version']}, building for {TARGET}\n")
        _print_row(["Family", *(f"{dtype} {column}" for dtype in DTYPES for column in ENGINE_COLUMNS)])
        _print_row(["---"] * (1 + len(ENGINE_COLUMNS) * len(DTYPES)))
        for row in rows or ROWS:
            try:
                built = {dtype: build_row(server, row, dtype) for dtype, server in servers.items()}
            except FamilyMissingError as reason:
                _print_row([row, str(reason)])
                continue
            cells = ((_percent(each.flop_share), str(len(each.failures))) for each in built.values())
            _print_row([row, *(cell for pair in cells for cell in pair)])
            for dtype, each in built.items():
                if each.failures or (
                    each.flop_share < LEAST_FLOP_SHARE and row not in (*KNOWN_MISSES, *HEAVY_IN_LONE_LAYERS)
                ):
                    missed.append("\n".join([f"{row} in {dtype}:", *(each.failures or [each.report])]))
    if missed:
        limits = f"at least {LEAST_FLOP_SHARE:.0%} of the FLOPs built, all by the first recipe"
        raise SystemExit("\n\n".join([f"\nA row needs {limits}. These miss:", *missed]))


def _require_known(asked: Sequence[str] | None, known: Collection[str]) -> None:
    if unknown := set(asked or ()) - set(known):
        raise SystemExit(f"There is no family {min(unknown)!r}. Choose from: {', '.join(known)}.")


def _cells(support: Support) -> list[str]:
    return [_percent(support.flop_share), f"{support.error:.0e}", str(support.late_builds)]


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(1000 * share) / 1000:.1%}"


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
