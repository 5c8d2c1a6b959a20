"""Train a network, score it and write its run folder. With -m, run a whole study.

segexp train data=acdc data.root=ACDC init=orthogonal
segexp train -m downsampling=maxpool,conv,conv_channel seed=0,1,2

sweeps=NAME reads a study from a file, and --dry-run lists its runs and their cost.
"""

import sys

from segexp.cli.verb import command, describe_groups, print_help, wants_help


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        from segexp.specs.train import TrainSpec

        return print_help(
            __doc__, TrainSpec, describe_groups([*TrainSpec.model_fields, "experiment", "sweeps"])
        )
    from segexp.cli.training import train_from_arguments

    return train_from_arguments(arguments)


if __name__ == "__main__":
    sys.exit(main())
