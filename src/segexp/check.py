"""Describe a dataset, draw a contact sheet of its labels, and list all its problems.

segexp check data=acdc data.root=ACDC data.split=ssl4mis
segexp check data=synapse data.root=SYNAPSE data.classes=all output=checked
"""

import sys

from segexp.cli.verb import command, print_help, wants_help

_SAME_AS_TRAIN = """\
data= is phantom, acdc, synapse or folder. The options of a single run and --config-dir are
accepted, so its training command can be checked as it stands.
"""


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        from segexp.specs.check import CheckSpec

        return print_help(__doc__, CheckSpec, _SAME_AS_TRAIN)
    from segexp.cli.checking import check_from_arguments

    check_from_arguments(arguments)
    return 0


if __name__ == "__main__":
    sys.exit(main())
