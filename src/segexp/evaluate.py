"""Score any tool's label maps against their references, or a run on a split or another dataset.

segexp evaluate pred=predictions truth=ACDC/testing output=scores
segexp evaluate run=RUN split=test protocol=slicewise
"""

import sys

from segexp.cli.verb import command, parse_options, print_help, wants_help
from segexp.errors import UserError
from segexp.specs.inference import EvaluateSpec

_DATA_HELP = """\
With run, data=NAME and data.root=FOLDER choose another dataset, and data.root alone finds one that
has moved. data.split, data.fold and the reader's other options are as in `train`.
"""


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        return print_help(__doc__, EvaluateSpec, _DATA_HELP)
    data_overrides = [a for a in arguments if a.startswith(("data=", "data."))]
    spec = parse_options(EvaluateSpec, [a for a in arguments if a not in data_overrides])
    if data_overrides and not spec.run:
        raise UserError(f"'{data_overrides[0]}' has no effect with pred=. Leave it out.")
    from segexp.cli.evaluation import evaluate

    evaluate(spec, data_overrides)
    return 0


if __name__ == "__main__":
    sys.exit(main())
