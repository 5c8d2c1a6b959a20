"""Train a network, score it and write its run folder. With -m, run a whole study.

segexp train data=acdc data.root=ACDC init=orthogonal
segexp train -m block=plain,my_module:MyBlock seed=0,1,2
segexp train -m downsampling=maxpool,conv,conv_channel seed=0,1,2

sweeps=NAME reads a study from a file, and --dry-run lists its runs and their cost. tune=lr trains
each variant at its own best rate, budgets=[0.25,1] compares at these shares of the budget, and
seed=auto adds seeds, up to max_seeds=10, until the answer is precise enough. margin=0.01 is the
difference in Dice that counts as none.

model, block, loss, optim, augment, callbacks and the U-Net's other groups also take your own code,
as in block=my_module:MyBlock block.options.NAME=VALUE.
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
