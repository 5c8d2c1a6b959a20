"""`predict`: reading, segmenting and writing overlap, and one bad file stops no other."""

import logging
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from segexp.cli.verb import MISTAKE
from segexp.data.scans import one_ahead
from segexp.data.splits import listing
from segexp.errors import UserError
from segexp.inference.listing import Scan, check_channel_files, find_scans
from segexp.inference.loading import load_run
from segexp.inference.prediction import Prediction
from segexp.inference.segmenter import Segmenter
from segexp.metrics.cardiac import VENTRICLES, measure_frame
from segexp.records.folders import folder_name
from segexp.records.formats import write_record
from segexp.records.predictions import PREDICTION_FILE, SYNTHETIC_RUN
from segexp.specs.inference import PredictSpec
from segexp.volumes.volume import Volume, read_note, write_volume

log = logging.getLogger(__name__)

_SIGNATURE = "segexp"  # the start of each written volume's note


def predict(spec: PredictSpec) -> int:
    segmenter = load_run(
        *spec.run,
        largest_component=spec.largest_component,
        flips=spec.flips,
        accelerator=spec.accelerator,
    )
    writer = _Writer(spec, segmenter, Path(spec.output).expanduser())
    problems: list[str] = []
    channels = len(segmenter.plan.intensity)
    scans = find_scans(Path(spec.input).expanduser(), channels, writer.folder, problems)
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
                yield scan, Prediction(segmenter, frames, spec.probabilities, spec.uncertainty)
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


@dataclass(frozen=True)
class _Writer:
    spec: PredictSpec
    segmenter: Segmenter
    folder: Path

    def refuse_losses(self, scans: Sequence[Scan]) -> None:
        """Before any work: no input is replaced, nor anything else that segexp did not write."""
        if self.folder.is_file() or self.folder.name.lower().endswith((".nii", ".nii.gz")):
            raise UserError(f"output={self.folder} names a file. Give a folder.")
        if self.folder.resolve() == Path(self.spec.input).expanduser().resolve():
            raise UserError("This could overwrite the inputs. Choose another output folder.")
        inputs = {path.resolve() for scan in scans for path in scan.files}
        targets = [
            place / scan.file_name for scan in scans for place in (self.folder, *self._map_folders)
        ]
        existing = [path for path in targets if path.exists()]
        if clash := next((path for path in existing if path.resolve() in inputs), None):
            raise UserError(
                f"This would overwrite the input {clash}. Choose another output folder."
            )
        foreign = [path.name for path in existing if not read_note(path).startswith(_SIGNATURE)]
        if foreign and not self.spec.overwrite:
            raise UserError(
                f"{self.folder} holds {listing(foreign, most=3)}, which segexp did not write. "
                "Choose another output folder, or add overwrite=true."
            )

    def write(self, scan: Scan, prediction: Prediction) -> str:
        """The label map comes last, so that where it exists the rest does. Returns a log line."""
        plan, like = self.segmenter.plan, prediction.frames[0]
        caveat = SYNTHETIC_RUN if plan.synthetic else ""

        def note(content: str) -> str:
            return f"{_SIGNATURE} {content}. {caveat}".strip()

        for index, folder in enumerate(self._class_folders):
            path = folder / scan.file_name
            write_volume(path, prediction.probability(index), like, note("probability"))
        if prediction.entropy is not None:
            path = self.folder / "uncertainty" / scan.file_name
            write_volume(path, prediction.entropy, like, note("entropy"))
        if self.spec.overlays:
            from segexp.reporting.predictions import draw_overlay

            path = self.folder / "overlays" / f"{scan.name}.png"
            images, title = [f.array[0] for f in prediction.frames], f"{caveat} {scan.name}".strip()
            draw_overlay(path, images, prediction.indices, title, plan.class_names)
        remark = self._measure_cine(scan, prediction, caveat)
        write_record(self.folder / PREDICTION_FILE, self.segmenter.record())
        labels = self.segmenter.label_ids(prediction.indices)
        write_volume(self.folder / scan.file_name, labels, like, note("labels"))
        return scan.file_name + (remark if prediction.indices.any() else ": nothing found")

    @property
    def _class_folders(self) -> list[Path]:
        names = ["background", *self.segmenter.plan.class_names] * self.spec.probabilities
        return [self.folder / "probabilities" / folder_name(name) for name in names]

    @property
    def _map_folders(self) -> list[Path]:
        return self._class_folders + [self.folder / "uncertainty"] * self.spec.uncertainty

    def _measure_cine(self, scan: Scan, prediction: Prediction, caveat: str) -> str:
        classes = dict(enumerate(map(str.lower, self.segmenter.plan.class_names), start=1))
        sides = [side for side in VENTRICLES if side in classes.values()]
        if len(prediction.frames) == 1 or not sides:
            return ""
        from segexp.reporting.predictions import write_cine

        spacing_mm = prediction.frames[0].spacing_mm
        frames = [measure_frame(labels, spacing_mm, classes) for labels in prediction.indices]
        if not all(frame[f"{side}_ml"] for frame in frames for side in sides):
            log.warning("%s: a ventricle was missed in some frames. Distrust its EF.", scan.name)
        function = write_cine(self.folder / scan.name, frames, caveat)
        fractions = [
            f", {side.upper()} EF {percent:.1f}%"
            for side in sides
            if not math.isnan(percent := function[f"{side}_ef_percent"])
        ]
        phases = "ED at frame {ed_frame}, ES at frame {es_frame}".format(**function)
        return f": {phases}{''.join(fractions)}"
