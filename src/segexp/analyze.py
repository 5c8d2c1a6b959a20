"""Look inside a run: gradient flow, filters, spectra, and what could be cut. Writes one page.

segexp analyze run=RUN
segexp analyze run=RUN other=RUN case=patient002_frame01 slice=4
"""

import sys

from segexp.cli.verb import command, parse_options, print_help, wants_help
from segexp.specs.analyze import AnalyzeSpec


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        return print_help(__doc__, AnalyzeSpec)
    spec = parse_options(AnalyzeSpec, arguments)
    from segexp.analysis.page.writing import write_analysis

    page, findings = write_analysis(spec)
    print(*findings, f"Analysis: {page}", sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
