"""Create a study's workspace in W&B: curves by variant, per-class bars, and Dice against cost.

segexp dashboard study=outputs/acdc-init entity=my-team
segexp dashboard study=outputs/acdc-init dry_run=true
"""

import os
import sys

from segexp.cli.verb import command, parse_options, print_help, wants_help
from segexp.specs.report import DashboardSpec


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        return print_help(__doc__, DashboardSpec)
    spec = parse_options(DashboardSpec, arguments)
    os.environ["WANDB_ERROR_REPORTING"] = "false"  # W&B reads it on import
    from segexp.tracking.dashboard import create_dashboard, print_dashboard

    print_dashboard(create_dashboard(spec))
    return 0


if __name__ == "__main__":
    sys.exit(main())
