"""Write a run's network and preprocessing as one file, to hand over.

segexp export run=RUN output=model.ckpt
python -m segexp.export run=RUN output=models/acdc-fold0.onnx
"""

import sys
from pathlib import Path

from segexp.cli.verb import command, parse_options, print_help, wants_help
from segexp.errors import UserError
from segexp.specs.inference import ExportSpec


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        return print_help(__doc__, ExportSpec)
    spec = parse_options(ExportSpec, arguments)
    from segexp.records.folders import RunFolder
    from segexp.records.ownership import Output

    path = Path(spec.output).expanduser()
    if path.resolve() == RunFolder(path.resolve().parent.parent).checkpoint:
        raise UserError(
            f"{path} is a run's own file. Choose a name such as model.ckpt or model.onnx."
        )
    output = Output(path.parent, path.name, overwrite=spec.overwrite)
    output.check()
    from segexp.inference.export import export_checkpoint, export_onnx
    from segexp.inference.loading import load_member

    member = load_member(spec.run)
    with output.draft() as draft:
        if path.suffix.lower() == ".ckpt":
            export_checkpoint(member, draft / path.name)
            remark = "It holds the weights and their preprocessing."
        else:
            difference = export_onnx(member, draft / path.name)
            remark = f"In onnxruntime its probabilities are within {difference:.0e} of torch's."
    print(f"Wrote {path}. {remark}")
    if member.plan.synthetic:
        print("The run trained on synthetic data: it is not fit for real scans.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
