"""One whole check: plans the parts, runs them, and keeps the table on disk up to date."""

import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cases import PUBLISHED

from .figures import load_figures
from .machine import collect_tests, this_machine
from .plan import GPU_TESTS, PRETENDED_TESTS, TESTS, plan
from .schedule import LOG, SKIPPED, UNFINISHED, Part, Room, Scheduler
from .table import Table, make_table
from .timing import FIGURES, checked_case

TABLE_FILE = "table.md"
EXIT_FAILED, EXIT_UNFINISHED = 1, 3
_CLEAN_UP_S = 20
"""For ending the parts and deleting their files."""
# On a card both sides round to 16 bits, each in its own order, through every block of several steps.
_TOLERANCE = 0.1
_PRETENDED = ("wan", "vae")
"""What `--pretend` runs unless it is told otherwise: one case for each kind of workflow."""


def run_check(only: Sequence[str] | None, out: Path, started: float, seconds: float, *, pretend: bool) -> int:
    """Prints the table and returns the exit code, within `seconds` of `started`."""
    chosen = only or [TESTS, *(_PRETENDED if pretend else PUBLISHED)]
    cases = {name: checked_case(name, pretend=pretend) for name in PUBLISHED if name in chosen}
    with ThreadPoolExecutor(1) as lister:
        listed = lister.submit(collect_tests, PRETENDED_TESTS if pretend else GPU_TESTS) if TESTS in chosen else None
        machine = this_machine()
        tests = listed.result() if listed else []
    if not machine.has_card:
        raise SystemExit("torch finds no graphics card. --pretend runs the check on a mock one.")
    out.mkdir(parents=True, exist_ok=True)
    # Without this, the parts would stay behind, some of them suspended.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    with tempfile.TemporaryDirectory(prefix="kiln-check-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / FIGURES).mkdir()
        parts = plan(list(cases), tests, machine.room, folder, pretend=pretend)
        if TESTS in chosen and not tests:
            parts.append(Part(TESTS, "GPU tests", [], Room(0, 0, 0), outcome=SKIPPED, detail="needs pytest"))

        def write_table() -> Table:
            table = make_table(cases, load_figures(folder / FIGURES), parts, _TOLERANCE)
            caption = (
                f"{'Pretended, on the mock card. ' * pretend}{machine.description}; {time.monotonic() - started:.0f} s."
            )
            (out / TABLE_FILE).write_text(f"{caption}\n\n{table}\n", encoding="utf-8")
            return table

        def on_progress(part: Part, event: str) -> None:
            print(f"{time.monotonic() - started:4.0f} s  {part.title}: {event}", file=sys.stderr, flush=True)
            write_table()

        try:
            scheduler = Scheduler(machine.room, folder, started + seconds - _CLEAN_UP_S, on_progress)
            scheduler.run([part for part in parts if part.outcome != SKIPPED])
        finally:
            for log in (*folder.glob(f"*/{LOG}"), *folder.glob("*/server.log")):
                shutil.copyfile(log, out / f"{log.parent.name}.{log.name}")
            table = write_table()
            print((out / TABLE_FILE).read_text(encoding="utf-8"), end="", flush=True)
    print(f"The table and the logs are in {out}.", file=sys.stderr)
    if table.has_failure:
        return EXIT_FAILED
    return EXIT_UNFINISHED if any(part.outcome == UNFINISHED for part in parts) else 0
