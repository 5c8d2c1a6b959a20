"""Write a run's network as ONNX, with free sizes and its preprocessing in the metadata.

segexp export run=RUN output=model.onnx
python -m segexp.export run=RUN output=models/acdc-fold0.onnx
"""

import sys
from pathlib import Path

from segexp.cli.verb import command, parse_options, print_help, wants_help
from segexp.specs.inference import ExportSpec


@command
def main(arguments: list[str]) -> int:
    if wants_help(arguments):
        return print_help(__doc__, ExportSpec)
    spec = parse_options(ExportSpec, arguments)
    from segexp.records.ownership import Output

    path = Path(spec.output).expanduser()
    output = Output(path.parent, path.name, overwrite=spec.overwrite)
    output.check()
    from segexp.inference.export import export_onnx
    from segexp.inference.loading import load_member

    member = load_member(spec.run)
    with output.draft() as draft:
        difference = export_onnx(member, draft / path.name)
    print(f"Wrote {path}. In onnxruntime its probabilities are within {difference:.0e} of torch's.")
    if member.plan.synthetic:
        print("The run trained on synthetic data: it is not fit for real scans.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
