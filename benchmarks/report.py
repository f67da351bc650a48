"""Presents measurements as a Markdown table and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from measure import Measurement, Settings

MEMORY_TITLES = {"host": "Peak RAM", "device": "Peak VRAM"}


def markdown(measurements: Sequence[Measurement], settings: Settings, hardware: str) -> str:
    rows = [_cells(measurement) for measurement in measurements]
    versions = ", ".join(f"{name} {version}" for name, version in measurements[0].versions.items())
    caption = (
        f"{hardware}; {versions}. Seeded weights, {settings.size} x {settings.size} pixels, "
        f"median of {settings.rounds * settings.steps} steps."
    )
    table = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join([caption, "", *(f"| {' | '.join(line)} |" for line in table)])


def write_json(path: Path, measurements: Sequence[Measurement], settings: Settings, hardware: str) -> None:
    document = {"hardware": hardware, "settings": asdict(settings), "cases": [asdict(entry) for entry in measurements]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _cells(measurement: Measurement) -> dict[str, str]:
    cells = {
        "Case": measurement.case,
        "Model": measurement.model,
        "Eager s/step": f"{measurement.eager.seconds_per_step:.3f}",
        "Kiln s/step": f"{measurement.kiln.seconds_per_step:.3f}",
        "Speed-up": f"{measurement.speedup:.2f}x",
        "Error": f"{measurement.relative_error:.1e}",
        "Compiled calls": f"{measurement.compiled_share:.1%}",
        "Build": f"{measurement.build_seconds:.0f} s ({measurement.compiles} built, {measurement.cache_hits} cached)",
    }
    for place, title in MEMORY_TITLES.items():
        eager, kiln = measurement.eager.peak_bytes[place], measurement.kiln.peak_bytes[place]
        if eager:
            cells[f"{title}, eager / Kiln"] = f"{eager / 1e9:.2f} / {kiln / 1e9:.2f} GB ({kiln / eager:.2f}x)"
    return cells
