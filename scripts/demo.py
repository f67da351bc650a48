"""Set up, render one workflow with and without Kiln, and print both speeds and the difference between the results."""

import argparse
from pathlib import Path

from bootstrap import enter_environment


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="a checkpoint that includes its text encoder and VAE (default: a small model with seeded weights)",
    )
    parser.add_argument("--prompt", default="a clay vase in a brick kiln, warm light", help="used with --checkpoint")
    parser.add_argument("--size", type=int, default=512, help="width and height in pixels (default: 512)")
    parser.add_argument("--steps", type=int, help="sampling steps (default: 4, or 20 with --checkpoint)")
    parser.add_argument("--cfg", type=float, default=7.0, help="guidance scale (default: 7)")
    arguments = parser.parse_args()
    if arguments.checkpoint and not arguments.checkpoint.is_file():
        parser.error(f"{arguments.checkpoint} is not a file")
    if arguments.steps is None:
        arguments.steps = 20 if arguments.checkpoint else 4
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    enter_environment()
    from harness.demo import run_demo  # Needs the packages that the set-up installs.

    run_demo(**vars(arguments))


if __name__ == "__main__":
    main()
