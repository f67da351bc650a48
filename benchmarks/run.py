"""Set up, then time Kiln against ComfyUI's best eager settings, through two real servers that take turns."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from bootstrap import enter_environment
from cases import CASES, DEFAULT_CASES
from locations import GENERATED


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DEFAULT_CASES, help="default: all but flux-bf16")
    parser.add_argument("--rounds", type=positive, default=3, help="timed renders on each server (default: 3)")
    parser.add_argument("--steps", type=positive, help="steps in a timed render (default: 1 on a CPU, 20 on a GPU)")
    parser.add_argument("--size", type=positive, default=512, help="width and height in pixels (default: 512)")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep Kiln's cache here (default: start cold)")
    parser.add_argument("--json", type=Path, metavar="FILE", default=GENERATED / "benchmark.json", help="the results")
    parser.add_argument("--test-models", action="store_true", help="use the tests' small models, for a quick trial")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    enter_environment()
    # These need the packages that the set-up installs.
    from harness import RenderError, ServerError, hardware_name
    from measure import Settings, default_steps, measure
    from report import markdown, write_json

    settings = Settings(arguments.size, arguments.steps or default_steps(), arguments.rounds, arguments.test_models)
    cache = arguments.cache.resolve() if arguments.cache else None
    measurements = []
    failed = []
    for name in arguments.cases:
        try:
            measurements.append(measure(name, settings, cache))
        except (RenderError, ServerError) as error:
            # A case takes minutes, so one failure should not cost the others.
            print(f"{name} failed: {error}", file=sys.stderr, flush=True)
            failed.append(name)
        else:
            write_json(arguments.json, measurements, settings, hardware_name())
    if measurements:
        print(f"\n{markdown(measurements, settings, hardware_name())}\n\nWritten to {arguments.json}")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
