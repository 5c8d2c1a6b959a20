"""Segment new scans with a trained run. Label maps keep each input's geometry and file name.

segexp predict run=RUN input=ACDC/testing output=predictions
segexp predict run=RUN input=patient090_4d.nii.gz output=cine overlays=true uncertainty=true
"""

import sys

from segexp.cli.verb import command, parse_options, print_help, wants_help
from segexp.specs.inference import PredictSpec


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        return print_help(__doc__, PredictSpec)
    spec = parse_options(PredictSpec, arguments)
    from segexp.cli.prediction import predict

    return predict(spec)


if __name__ == "__main__":
    sys.exit(main())
