"""Presents measurements as Markdown tables, as a chart and as JSON."""

import json
import runpy
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from cases import CASES, CORE, LABELS, DispatchTimes
from evening import Evening
from locations import PACK_ROOT
from measure import Figures, Measurement, Settings

_COLUMNS = (
    *("Case", "Contender", "s/step", "Against eager", "Kiln's lead", "Whole prompt"),
    *("Of peak", "Memory", "Error", "Cold start"),
)
_MOCKED_COLUMNS = (
    *("Case", "Contender", "ms/run", "Against eager", "Kiln's lead", "ms/step", "Whole prompt"),
    *("Launches", "Graph launches", "Recordings"),
)


def write_results(
    folder: Path,
    measurements: Sequence[Measurement],
    dispatch_us: DispatchTimes,
    evening: Evening | None,
    settings: Settings,
    hardware: str,
) -> str:
    """Returns the tables."""
    folder.mkdir(parents=True, exist_ok=True)
    document = {
        "hardware": hardware,
        "settings": asdict(settings),
        "dispatch_us": dispatch_us,
        "evening": evening and asdict(evening),
        "cases": [asdict(entry) for entry in measurements],
    }
    (folder / "benchmark.json").write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    sections = []
    if measurements:
        groups = {
            entry.case: {_label(row): row.seconds for row in entry.figures if not row.failure} for entry in measurements
        }
        # By location, as the pack's root must stay off the path.
        chart = runpy.run_path(str(PACK_ROOT / "runtime" / "diagnostics" / "chart.py"))
        chart["bar_chart"](groups).save(folder / "benchmark.png")
        sections.append(_markdown(measurements, settings, hardware))
    if dispatch_us:
        rows = [(name, f"{us['alone']:.0f} µs", f"{us['between kernels']:.0f} µs") for name, us in dispatch_us.items()]
        sections.append(_table(("Block", "Kiln's own time in a call, alone", "Between kernels"), rows))
    if evening:
        caption = f"An evening at {evening.size}×{evening.size} with {evening.steps} steps, on {hardware}"
        sections.append(_table((caption, "With Kiln, against none"), evening.rows()))
    text = "\n\n".join(sections)
    (folder / "benchmark.md").write_text(text + "\n", encoding="utf-8")
    return text


def _label(row: Figures) -> str:
    return LABELS[row.name]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows))


def _markdown(measurements: Sequence[Measurement], settings: Settings, hardware: str) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in measurements[0].versions.items())
    rows = [(entry, row) for entry in measurements for row in entry.figures]
    measured = [(entry, row) for entry, row in rows if not row.failure]
    sections = [f"{hardware}; {versions}. Seeded weights, {settings.rounds} rounds for each ratio."]
    if cells := [_cells(entry, row) for entry, row in measured if not CASES[entry.case].is_mocked]:
        caption = f"{settings.size}×{settings.size} pixels and {settings.steps} steps, unless a case has its own."
        sections += [caption, _table(_COLUMNS, cells)]
    if cells := [_mocked_cells(entry, row) for entry, row in measured if CASES[entry.case].is_mocked]:
        sections += ["On the mock card, with kernels that do nothing.", _table(_MOCKED_COLUMNS, cells)]
    starts = [
        [
            entry.case,
            _label(row),
            *(f"{seconds:.1f} s" if seconds else "" for seconds in (*row.first_picture_s.values(), row.all_built_s)),
        ]
        for entry, row in rows
        if len(row.first_picture_s) > 1 and not row.failure
    ]
    if starts:
        sections.append(
            _table(("Case", "First picture", "Cold", "After a restart", "At a new size", "All built"), starts)
        )
    sections += [f"{_label(row)} could not run {entry.case}: {row.failure}" for entry, row in rows if row.failure]
    return "\n\n".join(sections)


def _cells(entry: Measurement, row: Figures) -> list[str]:
    place = "device" if row.peak_bytes["device"] else "host"
    memory = row.peak_bytes[place]
    return [
        entry.case,
        "torch.compile" if row.name == CORE and not CASES[entry.case].has_sampler else _label_with_share(row),
        f"{row.seconds:.3g}",
        f"{row.speedup:.2f}×",
        f"{row.kiln_lead:.2f}×",
        _whole_prompt(row),
        f"{entry.flops / row.seconds / entry.peak_flops_per_s:.0%}" if entry.flops else "",
        f"{memory / 1e9:.1f} GB, {memory / entry.figures[0].peak_bytes[place]:.2f}×",
        f"{row.error_to_floats:.2e}" if row.error_to_floats else f"{row.error:.0e}" if row.error else "",
        f"{row.first_picture_s['cold']:.0f} s",
    ]


def _mocked_cells(entry: Measurement, row: Figures) -> list[str]:
    counts = row.card_counts
    return [
        entry.case,
        _label_with_share(row),
        f"{1000 * row.run_seconds:.0f}",
        f"{row.run_speedup:.2f}×",
        f"{row.kiln_run_lead:.2f}×",
        f"{1000 * row.seconds:.1f}",
        _whole_prompt(row),
        str(counts["aten_launches"] + counts["triton_launches"] + counts["library_launches"]),
        str(counts["graph_launches"]),
        str(counts["captures"]),
    ]


def _label_with_share(row: Figures) -> str:
    return _label(row) + ("" if row.compiled_share in (None, 1) else f" ({row.compiled_share:.0%} of calls)")


def _whole_prompt(row: Figures) -> str:
    return f"{row.prompt_seconds:.3g} s, {row.prompt_speedup:.2f}×"
