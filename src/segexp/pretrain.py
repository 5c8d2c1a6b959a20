"""Train a U-Net's encoder as an image classifier, and keep it at chosen epochs.

segexp pretrain data.root=IMAGENET trainer.max_epochs=5
segexp pretrain experiment=hidy2023 data.root=IMAGENET trainer=ddp trainer.devices=4
"""

import sys

from segexp.cli.verb import command, describe_groups, print_help, wants_help


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        from segexp.specs.pretrain import SEGMENTATION_ONLY, PretrainSpec

        groups = ["model", "stem", "downsampling", "skip", "init", "optim", "trainer", "logger"]
        return print_help(__doc__, PretrainSpec, describe_groups(groups), SEGMENTATION_ONLY)
    from segexp.cli.pretraining import pretrain_from_arguments

    return pretrain_from_arguments(arguments)


if __name__ == "__main__":
    sys.exit(main())
