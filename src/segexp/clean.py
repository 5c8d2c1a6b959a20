"""List superseded runs and cache entries with their sizes. Removes them only with remove=true.

segexp clean
segexp clean only=cache unused_days=30 remove=true
"""

import sys

from segexp.cli.verb import command, parse_options, print_help, wants_help
from segexp.specs.housekeeping import CleanSpec


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        return print_help(__doc__, CleanSpec)
    spec = parse_options(CleanSpec, arguments)
    from segexp.cli.housekeeping import clean

    clean(spec)
    return 0


if __name__ == "__main__":
    sys.exit(main())
