"""Everything that is measured on one run."""

import logging
from dataclasses import dataclass

import numpy as np

from segexp.analysis.ablation import Ablation, ablate
from segexp.analysis.disagreement import shared_cases
from segexp.analysis.gradients import Gradients, measure_gradients
from segexp.analysis.spectra import FeatureMaps, feature_maps
from segexp.analysis.subject import Subject
from segexp.analysis.suggestion import Suggestion, level_verdicts, suggest
from segexp.data.readers.base import Case
from segexp.data.splits import listing
from segexp.errors import UserError
from segexp.evaluation.scoring import LabelledScan
from segexp.models.anatomy import Layer
from segexp.specs.analyze import AnalyzeSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class View:
    """The slice whose feature maps are drawn."""

    case: Case
    scan: LabelledScan
    index: int


@dataclass(frozen=True)
class Findings:
    letter: str  # A or B where there are two runs, and otherwise empty
    subject: Subject
    view: View
    gradients: Gradients
    ablation: Ablation
    level_verdicts: dict[int, str]
    suggestion: Suggestion
    features: dict[Layer, FeatureMaps]

    def heading(self, text: str) -> str:
        return f"Run {self.letter}: {text}" if self.letter else text

    def file_name(self, name: str) -> str:
        return f"{name}-{self.letter.lower()}" if self.letter else name


def choose_view(subject: Subject, spec: AnalyzeSpec) -> View:
    cases = {case.name: case for case in subject.dataset.cases("all")}
    if spec.case is not None and spec.case not in cases:
        raise UserError(f"The dataset has no case '{spec.case}'. It has {listing(list(cases))}.")
    case = cases[spec.case] if spec.case else subject.cases[0]
    scan = subject.read(case)
    if spec.slice is not None and spec.slice >= len(scan.truth):
        raise UserError(f"slice={spec.slice}: {case.name} has slices 0 to {len(scan.truth) - 1}.")
    fullest = int(np.count_nonzero(scan.truth, axis=(1, 2)).argmax())
    return View(case, scan, fullest if spec.slice is None else spec.slice)


def same_view(view: View, first: Subject, second: Subject) -> View:
    """The first run's slice, as the second reads it."""
    twin = shared_cases(first, second, [view.case]).get(view.case)
    runs = f"{first.folder.path} and {second.folder.path}"
    if twin is None:
        raise UserError(f"{runs} are runs on different data. Analyse them one at a time.")
    scan = second.read(twin)
    if scan.image.axes != view.scan.image.axes:
        raise UserError(f"{runs} slice the scans along different axes. Analyse them one at a time.")
    return View(twin, scan, view.index)


def examine(subject: Subject, view: View, spec: AnalyzeSpec, letter: str = "") -> Findings:
    log.info("Measuring %s ...", subject.title)
    gradients = measure_gradients(subject, spec.batches)
    ablation = ablate(subject, spec.margin, spec.cases)
    return Findings(
        letter,
        subject,
        view,
        gradients,
        ablation,
        level_verdicts(gradients, ablation, spec.margin),
        suggest(subject, gradients, ablation, spec.margin),
        feature_maps(subject, view.scan.image, view.index),
    )
