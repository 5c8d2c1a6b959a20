"""Time `report` on a generated study of 500 runs, in a fresh process with its imports.

python benchmarks/report.py [--variants 10] [--seeds 10] [--folds 5]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from timing import time_python

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from reporting.generated_study import GeneratedStudy, Variant

BUILD = """
import sys
from segexp.reporting.report import write_report
from segexp.specs.report import ReportSpec
write_report(ReportSpec(study=sys.argv[1]))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"variants": 10, "seeds": 10, "folds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    variants = {
        f"variant{index}": Variant(
            effect=-0.004 * index,
            axes={"model.depth": 2 + index // 2, "skip": ("none", "residual")[index % 2]},
            outcomes={0: "collapsed"} if index == 1 else {},
        )
        for index in range(arguments.variants)
    }
    with tempfile.TemporaryDirectory() as scratch:
        study = GeneratedStudy(Path(scratch) / "benchmark", patients=20, extras=True)
        study.sweep(variants, arguments.seeds, arguments.folds)
        timing = time_python("-c", BUILD, study.path)
        page_megabytes = (study.path / "report" / "report.html").stat().st_size / 1e6
    print(
        f"{study.written} runs: {timing.seconds:.1f} s ({timing.cpu_seconds:.1f} s of "
        f"CPU), {timing.peak_mb:.0f} MB of memory, a page of {page_megabytes:.1f} MB"
    )


if __name__ == "__main__":
    main()
