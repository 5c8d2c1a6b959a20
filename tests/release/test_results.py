"""docs/results.md against the tables that the report wrote."""

from pathlib import Path

import pandas as pd
import pytest

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "results.md").read_text(encoding="utf-8").replace("\N{MINUS SIGN}", "-")


@pytest.mark.parametrize(
    "file", sorted(DOCS.glob("results/*/verdicts.csv")), ids=lambda f: f.parent.name
)
def test_the_page_gives_each_verdict_as_the_report_did(file):
    assert f"({file.relative_to(DOCS).as_posix()})" in PAGE
    for row in pd.read_csv(file).itertuples():
        cells = row.mean, row.verdict, row.difference, row.low, row.high
        assert "| {:.3f} | {} | {:+.3f} | {:+.3f} to {:+.3f} |".format(*cells) in PAGE
