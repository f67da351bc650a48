"""Which parts there are, what each needs, and their order: the most valuable first."""

import importlib.util
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby, zip_longest
from math import inf
from pathlib import Path

from cases import CORE, DEFAULTS, EAGER, INDUCTOR, PUBLISHED, TENSORRT
from locations import PACK_ROOT

from .figures import LORA, PLAIN, SETTINGS, SHORT
from .schedule import SKIPPED, Part, Room
from .timing import Timing, checked_case

TESTS = "tests"
GPU_TESTS = "tests/gpu"
PRETENDED_TESTS = f"{GPU_TESTS}/test_card.py::test_one_setting_turns_graphs_off"

# Estimates, for a process with torch and a CUDA context. Kiln's worker is a second one.
_PROCESS_RAM_GB = 2.5
_PROCESS_VRAM_GB = 0.8
_TEST_NEEDS = Room(cores=1, ram_gb=7, vram_gb=3.5)


def plan(cases: Sequence[str], tests: Sequence[str], room: Room, folder: Path, *, pretend: bool) -> list[Part]:
    """Parts that this machine cannot run come back as skipped."""

    def timing(case: str, contenders: Sequence[str], settings: Sequence[str]) -> Part:
        return _timing_part(Timing(case, contenders, settings, pretend), room, folder)

    test_parts = [_test_part(index, test, folder, pretend) for index, test in enumerate(_widest_first(tests))]
    main = [case for case in cases if CORE in PUBLISHED[case].visitors]
    others = [timing(case, (CORE,), (PLAIN,)) for case in main if not PUBLISHED[case].has_sampler]
    main = [case for case in main if PUBLISHED[case].has_sampler]
    kiln = [timing(case, _with_kiln(case), SETTINGS if case in main else (PLAIN,)) for case in cases]
    # Core's parts start with the smallest, since one that finds no room holds up the rest.
    main.sort(key=lambda case: PUBLISHED[case].published_model.weights_gb)
    if pretend:
        return [*test_parts, *kiln, *(timing(case, (CORE,), (PLAIN, LORA)) for case in main), *others]
    core = [timing(case, (CORE,), (PLAIN, LORA)) for case in main]
    short = [timing(case, (CORE,), (SHORT,)) for case in reversed(main)]
    return [*test_parts[:1], *kiln, *core, *others, *test_parts[1:], *short]


def _with_kiln(case: str) -> tuple[str, ...]:
    """Eager is the reference of all others."""
    return (EAGER, TENSORRT) if case == TENSORRT else (EAGER, DEFAULTS, INDUCTOR)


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
    model = checked_case(timing.case, pretend=timing.pretend).published_model
    is_kiln, is_short = CORE not in timing.contenders, timing.settings[0] == SHORT
    compiler = "Kiln" if is_kiln else "TorchCompileModel"
    processes = 2 if is_kiln else 1
    vram_gb = 0 if timing.pretend else model.weights_gb + model.working_gb + processes * _PROCESS_VRAM_GB
    # torch.compile builds anew for offloaded weights, and holds the card's memory meanwhile.
    needs = Room(1 if is_kiln else 2, model.weights_gb + 2 * _PROCESS_RAM_GB, inf if is_short else vram_gb)
    name = f"{timing.case}-{compiler}{'-short' * is_short}"
    script = PACK_ROOT / "scripts" / "gpu_check.py"
    command = [sys.executable, str(script), "--part", json.dumps(asdict(timing)), "--out", str(folder / name)]
    part = Part(name, f"{model.title}, {compiler}" + f", {SHORT}" * is_short, command, needs)
    if model.weights_gb + _PROCESS_RAM_GB > room.ram_gb:
        part.outcome, part.detail = SKIPPED, f"needs {model.weights_gb + _PROCESS_RAM_GB:.0f} GB of free RAM"
    if timing.case == TENSORRT and importlib.util.find_spec("torch_tensorrt") is None:
        part.outcome, part.detail = SKIPPED, "needs TensorRT; `kiln doctor` gives the command that installs it"
    return part
