"""List the studies with their answers, or show where each run of one study stands.

segexp status
segexp status study=outputs/acdc-init
"""

import sys

from segexp.cli.verb import command, parse_options, print_help, wants_help
from segexp.specs.housekeeping import StatusSpec


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        return print_help(__doc__, StatusSpec)
    spec = parse_options(StatusSpec, arguments)
    from segexp.cli.housekeeping import print_status

    print_status(spec)
    return 0


if __name__ == "__main__":
    sys.exit(main())
