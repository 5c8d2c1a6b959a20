"""Compare a study's variants, and write its verdicts, tables and figures. Unfinished ones too.

segexp report study=outputs/acdc-init
segexp report study=outputs/acdc-init split=test metric=hd95_mm anonymous=true
segexp report 'study=[outputs/acdc-init,outputs/ct-init]' 'names=[acdc:ACDC,init=glorot:Glorot]'
segexp report study=outputs/acdc-init 'external=[nnU-Net:predictions]'
"""

import sys

from segexp.cli.verb import command, parse_options, print_help, wants_help
from segexp.specs.report import ReportSpec


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        return print_help(__doc__, ReportSpec)
    spec = parse_options(ReportSpec, arguments)
    from segexp.reporting.report import print_report, write_report

    print_report(write_report(spec))
    return 0


if __name__ == "__main__":
    sys.exit(main())
