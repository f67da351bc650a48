"""Set up, sample every model family with and without Kiln, and print the support table of docs/models.md."""

import argparse

from bootstrap import enter_environment


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["inductor", "iree"], help="default: inductor iree")
    parser.add_argument(
        "--family", action="append", dest="families", metavar="NAME", help='only this row, such as "Flux 2"; repeatable'
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    enter_environment()
    from harness.support_table import print_support_table  # Needs the packages that the set-up installs.

    print_support_table(**vars(arguments))


if __name__ == "__main__":
    main()
