"""Set up, sample every model family with and without Kiln, and print the support table of docs/models.md."""

import argparse

from bootstrap import enter_environment

TEMPLATES = "comfyui-workflow-templates-json==0.1.123"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "backends",
        nargs="*",
        default=["inductor", "iree"],
        help="default: inductor iree; tensorrt gets a table of what it builds",
    )
    parser.add_argument(
        "--family", action="append", dest="families", metavar="NAME", help='only this row, such as "Flux 2"; repeatable'
    )
    parser.add_argument("--templates", action="store_true", help="only count ComfyUI's templates by family")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    enter_environment([TEMPLATES] if arguments.templates else [])
    # These need the packages that the set-up installs.
    from harness.support_table import print_engine_table, print_support_table
    from harness.templates import print_template_counts

    if arguments.templates:
        print_template_counts()
        return
    if running := [name for name in arguments.backends if name != "tensorrt"]:
        print_support_table(running, arguments.families)
    if "tensorrt" in arguments.backends:
        print_engine_table(arguments.families)


if __name__ == "__main__":
    main()
