"""Set up, then time Kiln against ComfyUI's best eager settings and its peers, through real servers that take turns."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from bootstrap import enter_environment
from cases import CASES, CONTENDERS, DISPATCH, EAGER, EVENING, DispatchTimes
from locations import GENERATED

# Installed without what it lists: numpy is there already, and its telemetry is not wanted.
OPENVINO = "openvino==2026.5.1"
STEPS_OF_AN_EVENING = 4


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    visitors = [name for name in CONTENDERS if name != EAGER]
    parser.add_argument(
        "--cases", nargs="+", choices=[DISPATCH, EVENING, *CASES], help="default: all that suit the device"
    )
    parser.add_argument("--beside", nargs="*", choices=visitors, help="who joins eager and Kiln (default: all)")
    parser.add_argument("--rounds", type=positive, default=3, help="timed renders for each ratio (default: 3)")
    parser.add_argument("--steps", type=positive, help="steps in a timed render (default: 1 on a CPU, 20 on a GPU)")
    parser.add_argument("--size", type=positive, default=512, help="width and height in pixels (default: 512)")
    parser.add_argument("--paged", action="store_true", help="on a GPU, use dynamic VRAM in place of --highvram")
    parser.add_argument("--output", type=Path, metavar="DIR", default=GENERATED / "benchmark", help="for the results")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="for the servers' logs and caches; a rerun is not cold"
    )
    parser.add_argument("--test-models", action="store_true", help="use the tests' small models, for a quick trial")
    return parser.parse_args()


def time_dispatch() -> DispatchTimes:
    print(DISPATCH, flush=True)
    script = subprocess.run(
        [sys.executable, Path(__file__).with_name("dispatch.py")], stdout=subprocess.PIPE, check=True
    )
    return dict(json.loads(script.stdout.splitlines()[-1]))


def main() -> None:
    arguments = parse_arguments()
    enter_environment(extras=[OPENVINO])
    # The owner's own settings would change what is measured.
    for name in [name for name in os.environ if name.startswith("KILN_")]:
        del os.environ[name]
    # These need the packages that the set-up installs.
    from evening import measure_evening
    from harness import RenderError, ServerError, cpu_has_bf16, hardware_name, has_gpu
    from measure import Settings, default_steps, measure
    from mocked import missing_requirement
    from report import write_results

    steps = arguments.steps or default_steps()
    settings = Settings(
        arguments.size, steps, arguments.rounds, arguments.test_models, arguments.beside, arguments.paged
    )
    suitable = (name for name, case in CASES.items() if has_gpu() or case.suits_cpu(has_bf16=cpu_has_bf16()))
    names = arguments.cases or [DISPATCH, *(name for name in suitable if not CASES[name].runs_only_when_named)]
    if any(CASES[name].is_mocked for name in names if name in CASES) and (reason := missing_requirement()):
        raise SystemExit(f"Cannot run these cases: {reason}.")
    dispatch_us: DispatchTimes = {}
    measurements, evening, failed, tables = [], None, [], ""
    for name in names:
        try:
            if name == DISPATCH:
                dispatch_us = time_dispatch()
            elif name == EVENING:
                evening = measure_evening(arguments.size, arguments.steps or STEPS_OF_AN_EVENING, arguments.keep)
            else:
                measurements.append(measure(name, settings, arguments.keep))
        except (RenderError, ServerError) as error:
            # A case takes minutes, so one failure should not cost the others.
            print(f"{name} failed: {error}", file=sys.stderr, flush=True)
            failed.append(name)
        else:
            tables = write_results(arguments.output, measurements, dispatch_us, evening, settings, hardware_name())
    if tables:
        print(f"\n{tables}\n\nWritten to {arguments.output}")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
