"""`segexp VERB key=value ...`"""

import importlib
import sys

from segexp.cli.verb import command
from segexp.errors import unknown_name

VERBS = {
    "train": "Train and score one run, or a study with -m",
    "pretrain": "Train an encoder on photographs, or on scans without labels",
    "check": "Describe a dataset and list all its problems",
    "predict": "Segment new scans with a trained run",
    "evaluate": "Score a run, or any tool's label maps",
    "analyze": "Gradient flow, Fourier and filter analysis of a run",
    "report": "Verdicts, tables and figures for a study",
    "dashboard": "Create a study's W&B workspace",
    "status": "What studies are here, and what is running",
    "clean": "List what can go, and remove it when told to",
    "export": "Write a run's network as one file, to hand over",
}


@command
def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: segexp VERB key=value ... | segexp VERB --help | segexp --version\n")
        print("\n".join(f"  {verb:<10} {job}" for verb, job in VERBS.items()))
        return 0
    if arguments[0] == "--version":
        from importlib.metadata import version

        print("segexp", version("segexp"))
        return 0
    if arguments[0] not in VERBS:
        raise unknown_name("verb", arguments[0], VERBS)
    return importlib.import_module(f"segexp.{arguments[0]}").main(arguments[1:])


if __name__ == "__main__":
    sys.exit(main())
