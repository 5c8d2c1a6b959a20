"""`predict`: reading, segmenting and writing overlap, and one bad file stops no other."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segexp.cli.verb import MISTAKE
from segexp.data.labels import LabelScheme
from segexp.data.scans import one_ahead
from segexp.errors import UserError
from segexp.inference.listing import Scan, check_channel_files, find_references, find_scans
from segexp.inference.loading import load_run
from segexp.inference.prediction import Prediction
from segexp.inference.segmenter import Segmenter
from segexp.metrics.cardiac import VENTRICLES, measure_frame
from segexp.records.folders import folder_name
from segexp.records.formats import read_record, write_record
from segexp.records.ownership import Output, check_outputs
from segexp.records.predictions import PREDICTION_FILE, SYNTHETIC_RUN, SegmenterRecord
from segexp.specs.inference import PredictSpec
from segexp.volumes.formats import volume_name, write_volume
from segexp.volumes.volume import Volume

log = logging.getLogger(__name__)


def predict(spec: PredictSpec) -> int:
    segmenter = load_run(
        *spec.run,
        largest_component=spec.largest_component,
        flips=spec.flips,
        accelerator=spec.accelerator,
        check_intensities=spec.check_intensities,
    )
    source, folder = Path(spec.input).expanduser(), Path(spec.output).expanduser()
    problems: list[str] = []
    channels = len(segmenter.plan.intensity)
    scans = find_scans(source, channels, folder, problems)
    writer = _Writer(spec, segmenter, folder, _references(spec, scans, source))
    writer.refuse_losses(scans)
    if segmenter.plan.synthetic:
        log.warning("%s These label maps say nothing about real scans.", SYNTHETIC_RUN)

    def read(scan: Scan) -> list[Volume]:
        check_channel_files(scan)
        return segmenter.read(scan.files)

    def predictions() -> Iterator[tuple[Scan, Prediction]]:
        for scan, reading in zip(scans, one_ahead(read, scans), strict=True):
            try:
                frames = reading.result()
                spill_folder = writer.folder if spec.probabilities else None
                yield scan, Prediction(segmenter, frames, spill_folder, spec.uncertainty)
            except UserError as error:
                problems.append(str(error))

    done = 0
    for writing in one_ahead(lambda pair: writer.write(*pair), predictions()):
        try:
            print(writing.result(), flush=True)
            done += 1
        except UserError as error:
            problems.append(str(error))
    for problem in dict.fromkeys(problems):
        print(f"Error: {problem}", file=sys.stderr)
    ensemble = f" with {len(segmenter.members)} networks" * (len(segmenter.members) > 1)
    print(f"Segmented {done} of {len(scans)}{ensemble}. Label maps: {writer.folder}")
    return MISTAKE if problems else 0


def _references(spec: PredictSpec, scans: Sequence[Scan], source: Path) -> dict[str, Path]:
    if not spec.overlays:
        return {}
    truth = Path(spec.truth).expanduser() if spec.truth else None
    references = find_references(scans, source, truth)
    if truth and not references:
        raise UserError(f"truth={truth} holds no reference for any of these scans.")
    return references


@dataclass(frozen=True)
class _Writer:
    spec: PredictSpec
    segmenter: Segmenter
    folder: Path
    references: Mapping[str, Path]  # by the scans' names

    def refuse_losses(self, scans: Sequence[Scan]) -> None:
        """Before any work: no input is replaced, nor any file that is not segexp's."""
        if self.folder.is_file() or (volume_name(self.folder) and not self.folder.is_dir()):
            raise UserError(f"output={self.folder} names a file. Give a folder.")
        if self.folder.resolve() == Path(self.spec.input).expanduser().resolve():
            raise UserError("This could overwrite the inputs. Choose another output folder.")
        planned = {self._output(scan.file_name): self._beside(scan) for scan in scans}
        inputs = {path.resolve() for scan in scans for path in scan.files}
        inputs |= {path.resolve() for path in self.references.values()}
        for output, names in planned.items():
            for path in (self.folder / name for name in (output.main_file, *names)):
                if path.exists() and path.resolve() in inputs:
                    raise UserError(
                        f"This would overwrite the input {path}. Choose another output folder."
                    )
        check_outputs(planned | {self._output(PREDICTION_FILE): []})
        self._refuse_mixed_classes(scans)

    def write(self, scan: Scan, prediction: Prediction) -> str:
        """Returns a log line."""
        plan, like = self.segmenter.plan, prediction.frames[0]
        caveat = SYNTHETIC_RUN if plan.synthetic else ""

        def note(content: str) -> str:
            return f"segexp {content}. {caveat}".strip()

        with self._output(PREDICTION_FILE).draft() as draft:
            write_record(draft / PREDICTION_FILE, self.segmenter.record())
        with closing(prediction), self._output(scan.file_name).draft(adding=True) as draft:
            for index, name in enumerate(self._probability_files(scan)):
                write_volume(draft / name, prediction.probability(index), like, note("probability"))
            if prediction.entropy is not None:
                path = draft / _uncertainty_file(scan)
                write_volume(path, prediction.entropy, like, note("entropy"))
            if self.spec.overlays:
                self._draw(draft / _overlay_file(scan), scan, prediction, caveat)
            remark = self._measure_cine(draft, scan, prediction, caveat)
            labels = self.segmenter.label_ids(prediction.indices)
            write_volume(draft / scan.file_name, labels, like, note("labels"))
        return scan.file_name + (remark if prediction.indices.any() else ": nothing found")

    def _output(self, main_file: str) -> Output:
        return Output(self.folder, main_file, overwrite=self.spec.overwrite)

    def _beside(self, scan: Scan) -> list[str]:
        """The files that go with a scan's label map, as far as is known before it is read."""
        names = self._probability_files(scan)
        if self.spec.uncertainty:
            names.append(_uncertainty_file(scan))
        if self.spec.overlays:
            names.append(_overlay_file(scan))
        return names

    def _probability_files(self, scan: Scan) -> list[str]:
        classes = ["background", *self.segmenter.plan.class_names] * self.spec.probabilities
        return [f"probabilities/{folder_name(name)}/{scan.file_name}" for name in classes]

    def _refuse_mixed_classes(self, scans: Sequence[Scan]) -> None:
        """One `prediction.json` tells `evaluate` what the ids of all the label maps mean."""
        record = self.folder / PREDICTION_FILE
        if self.spec.overwrite or not record.exists():
            return
        staying = {path.name for path in self.folder.iterdir() if volume_name(path)}
        staying -= {scan.file_name for scan in scans}
        if staying and read_record(record, SegmenterRecord).classes != self.segmenter.plan.classes:
            raise UserError(
                f"{self.folder} holds label maps with other classes, such as {min(staying)}. "
                "Choose another output folder."
            )

    def _draw(self, path: Path, scan: Scan, prediction: Prediction, caveat: str) -> None:
        from segexp.reporting.predictions import draw_overlay

        reference = self._reference(scan, prediction)
        title, names = f"{caveat} {scan.name}".strip(), self.segmenter.plan.class_names
        draw_overlay(path, prediction.frames, prediction.indices, reference, title, names)

    def _reference(self, scan: Scan, prediction: Prediction) -> np.ndarray | None:
        """As class indices. One that does not fit the scan costs only its row in the picture."""
        from segexp.evaluation.label_maps import read_reference

        if scan.name not in self.references or len(prediction.frames) > 1:
            return None
        plan = self.segmenter.plan
        try:
            ids = read_reference(self.references[scan.name], prediction.frames[0], plan.classes)
        except UserError as error:
            log.warning("%s The overlay is drawn without it.", error)
            return None
        return LabelScheme.of(plan).indices(ids)[None]

    def _measure_cine(self, draft: Path, scan: Scan, prediction: Prediction, caveat: str) -> str:
        classes = dict(enumerate(map(str.lower, self.segmenter.plan.class_names), start=1))
        sides = [side for side in VENTRICLES if side in classes.values()]
        if len(prediction.frames) == 1 or not sides:
            return ""
        from segexp.reporting.predictions import write_cine

        spacing_mm = prediction.frames[0].spacing_mm
        frames = [measure_frame(labels, spacing_mm, classes) for labels in prediction.indices]
        function = write_cine(draft / scan.name, frames, caveat)
        remarks = []
        if function["ed_frame"]:
            remarks.append("ED at frame {ed_frame}, ES at frame {es_frame}".format(**function))
        for side in sides:
            if (percent := function[f"{side}_ef_percent"]) is None:
                log.warning(
                    "%s: the %s was missed in some frames, so it has no EF.",
                    scan.name,
                    side.upper(),
                )
            else:
                remarks.append(f"{side.upper()} EF {percent:.1f}%")
        return f": {', '.join(remarks)}" if remarks else ""


def _uncertainty_file(scan: Scan) -> str:
    return f"uncertainty/{scan.file_name}"


def _overlay_file(scan: Scan) -> str:
    return f"overlays/{scan.name}.png"
