"""Time `report` on a generated study of 500 runs, in a fresh process with its imports.

python benchmarks/report.py [--variants 10] [--seeds 10] [--folds 5]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", BUILD, study.path], check=True)
        wall_seconds = time.perf_counter() - start
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        page_megabytes = (study.path / "report" / "report.html").stat().st_size / 1e6
    print(
        f"{study.written} runs: {wall_seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of "
        f"CPU), {usage.ru_maxrss / 1024:.0f} MB of memory, a page of {page_megabytes:.1f} MB"
    )


if __name__ == "__main__":
    main()
