"""Pretrain a U-Net's encoder, and keep it at chosen epochs.

segexp pretrain task=masked data=acdc data.root=ACDC data.fold=0
segexp pretrain data.root=IMAGENET trainer.max_epochs=5
segexp pretrain experiment=hidy2023 data.root=IMAGENET trainer=ddp trainer.devices=4
"""

import sys

from segexp.cli.verb import command, describe_groups, print_help, wants_help


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        from segexp.specs import pretrain as specs

        groups = ["model", "block", "stem", "downsampling", "skip", "init"]
        groups += ["optim", "callbacks", "trainer", "logger"]
        if "task=masked" in arguments:
            groups = ["data", "augment", *groups]
            return print_help(
                __doc__, specs.MaskedSpec, describe_groups(groups), specs.SEGMENTATION_ONLY
            )
        return print_help(
            __doc__, specs.PretrainSpec, describe_groups(groups), specs.NOT_FOR_CLASSIFIERS
        )
    from segexp.cli.pretraining import pretrain_from_arguments

    return pretrain_from_arguments(arguments)


if __name__ == "__main__":
    sys.exit(main())
