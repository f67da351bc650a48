"""Which parts there are, what each needs, and their order: the most valuable first."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby, zip_longest
from math import inf
from pathlib import Path

from locations import PACK_ROOT

from .cases import FULL, QUANTISED, TINY, VAE
from .figures import CORE, KILN, LORA, PLAIN, SETTINGS, SHORT
from .measure import Timing
from .schedule import SKIPPED, Part, Room

TESTS = "tests"
GPU_TESTS = "tests/gpu"
PRETENDED_CARD_TEST = "tests/card/test_recipe.py::test_one_artifact_serves_other_sizes"

# Estimates, for a process with torch and a CUDA context. Kiln's worker is a second one.
_PROCESS_RAM_GB = 2.5
_PROCESS_VRAM_GB = 0.8
_TEST_NEEDS = Room(cores=1, ram_gb=7, vram_gb=3.5)


def plan(cases: Sequence[str], tests: Sequence[str], room: Room, folder: Path, *, pretend: bool) -> list[Part]:
    """Parts that this machine cannot run come back as skipped."""

    def timing(case: str, contender: str, settings: Sequence[str]) -> Part:
        return _timing_part(Timing(case, contender, settings, pretend), room, folder)

    test_parts = [_test_part(index, test, folder, pretend) for index, test in enumerate(_widest_first(tests))]
    kiln = [timing(case, KILN, (PLAIN,) if case in (VAE, *QUANTISED) else SETTINGS) for case in cases]
    # Core has no node for a VAE. Its parts start with the smallest, since one that finds no room holds up the rest.
    models = sorted((case for case in cases if case not in (VAE, *QUANTISED)), key=lambda case: FULL[case].weights_gb)
    if pretend:
        return [*test_parts, *kiln, *(timing(case, CORE, SETTINGS) for case in models)]
    core = [timing(case, CORE, (PLAIN, LORA)) for case in models]
    short = [timing(case, CORE, (SHORT,)) for case in reversed(models)]
    return [*test_parts[:1], *kiln, *core, *test_parts[1:], *short]


def _widest_first(tests: Sequence[str]) -> list[str]:
    """One case of each test function before the second of any."""
    functions = [list(cases) for _, cases in groupby(tests, lambda test: test.partition("[")[0])]
    return [test for rank in zip_longest(*functions) for test in rank if test is not None]


def _test_part(index: int, test: str, folder: Path, pretend: bool) -> Part:
    name = f"test-{index}"
    options = ["--quiet", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder / name / 'tmp'}"]
    needs = Room(1, _PROCESS_RAM_GB, 0) if pretend else _TEST_NEEDS
    return Part(name, test.rpartition("::")[2], [sys.executable, "-m", "pytest", *options, test], needs, is_test=True)


def _timing_part(timing: Timing, room: Room, folder: Path) -> Part:
    case = (TINY if timing.pretend else FULL)[timing.case]
    is_kiln, is_short = timing.contender == KILN, timing.settings[0] == SHORT
    processes = 2 if is_kiln else 1
    vram_gb = 0 if timing.pretend else case.weights_gb + case.working_gb + processes * _PROCESS_VRAM_GB
    # torch.compile builds anew for offloaded weights, and holds the card's memory meanwhile.
    needs = Room(1 if is_kiln else 2, case.weights_gb + 2 * _PROCESS_RAM_GB, inf if is_short else vram_gb)
    name = f"{timing.case}-{timing.contender}{'-short' * is_short}"
    script = PACK_ROOT / "scripts" / "gpu_check.py"
    command = [sys.executable, str(script), "--part", json.dumps(asdict(timing)), "--out", str(folder / name)]
    part = Part(name, f"{case.title}, {timing.contender}" + f", {SHORT}" * is_short, command, needs)
    if case.weights_gb + _PROCESS_RAM_GB > room.ram_gb:
        part.outcome, part.detail = SKIPPED, f"needs {case.weights_gb + _PROCESS_RAM_GB:.0f} GB of free RAM"
    return part
