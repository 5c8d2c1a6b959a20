"""Scoring any tool's label maps against their references. Imports no torch."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from segexp.data.conventions.dataset_json import DatasetJson
from segexp.data.conventions.edges import WHITE
from segexp.data.conventions.legend import OVERLAP, Legend, make_legend, segment_names
from segexp.data.conventions.masks import check_binary_conventions
from segexp.data.labels import LabelScheme
from segexp.data.scans import class_indices, in_threads, one_ahead, read_labels
from segexp.data.splits import listing
from segexp.errors import Problems, UserError
from segexp.evaluation.references import cases_of, declared_beside
from segexp.evaluation.scorecard import Scorecard
from segexp.inference.listing import Pair
from segexp.metrics.inputs import label_ids
from segexp.records.predictions import SYNTHETIC_RUN, SegmenterRecord
from segexp.volumes.formats import read_note, volume_name
from segexp.volumes.volume import Segments, Volume, aligned_to

log = logging.getLogger(__name__)

_MOST_IDS = 255


@dataclass
class _Side:
    """What the predictions, or the references, hold in each file."""

    ids: dict[Path, set[int]] = field(default_factory=dict)
    segments: dict[Path, Mapping[int, Segments]] = field(default_factory=dict)

    @property
    def all_ids(self) -> set[int]:
        return set().union(*self.ids.values())


def score_label_maps(
    pairs: Sequence[Pair],
    given: Mapping[int, str] | None = None,
    segmenter: SegmenterRecord | None = None,
    protocols: Sequence[str] = (),
    by_index: bool = False,
    ignore_label: int | None = None,
) -> Scorecard:
    """`given` names the references' ids, and `segmenter` is the run that made the predictions."""
    preds, truths = _look_inside(pairs, by_index)
    declared = DatasetJson(label_names=given) if given else declared_beside(pairs[0].truth)
    declared = replace(declared, ignore_label=ignore_label or declared.ignore_label)
    predicted = LabelScheme(segmenter.classes, segmenter.regions) if segmenter else LabelScheme({})
    run_segments = _as_segments(predicted.classes, truths.segments, declared.aliases)
    legend = _legend(preds, truths, run_segments, declared, is_choice=bool(given))
    scheme, renumbering = _scheme(legend, declared, predicted, is_choice=bool(given))
    if only_class := _only_class(scheme, preds, truths):
        legend = replace(legend, only_class=only_class)
        scheme = scheme if scheme.classes else LabelScheme({only_class: str(only_class)})
    elif not legend.names:
        scheme = _covering(scheme, preds.all_ids | truths.all_ids)

    card = Scorecard("all", scheme.classes, regions=scheme.regions, ignore=scheme.ignore)
    card.synthetic = bool(segmenter and segmenter.synthetic)
    card.synthetic |= any(SYNTHETIC_RUN in read_note(pair.pred) for pair in pairs)
    readings = one_ahead(lambda pair: _read_pair(pair, by_index), pairs)
    for case, reading in zip(cases_of(pairs), readings, strict=True):
        pred, truth = reading.result()
        pred = legend.applied(replace(pred, segments=pred.segments or run_segments))
        arrays = _renumbered(pred.array[0], renumbering), legend.applied(truth).array[0]
        card.pictures = truth.is_picture
        card.add(case, *arrays, truth.spacing_mm)
        for protocol in protocols:
            card.add_protocol(protocol, case, *arrays, truth.spacing_mm)
    return card


def read_reference(path: Path, like: Volume, classes: Mapping[int, str]) -> np.ndarray:
    """Any label map on `like`'s grid, under the ids of `classes` where its segments have names."""
    labels = read_labels(path, like=like)
    aliases = declared_beside(path).aliases if labels.segments else {}
    names = segment_names([labels.segments], aliases)
    chosen = [name for name in classes.values() if name.casefold() in names]
    legend = make_legend({path: labels.segments}, classes, chosen, aliases)
    if list(classes) in ([1], [WHITE]):
        legend = replace(legend, only_class=next(iter(classes)))
    return legend.applied(labels).array[0]


def _look_inside(pairs: Sequence[Pair], by_index: bool) -> tuple[_Side, _Side]:
    """Every fault is listed before anything is scored."""
    sides, remarks = (_Side(), _Side()), defaultdict(list)

    def look(pair: Pair) -> str | None:
        try:
            for side, volume in zip(sides, _read_pair(pair, by_index), strict=True):
                path, ids = volume.source.path, label_ids(volume.array) - {0}
                if len(ids) >= _MOST_IDS:
                    return f"{path} holds {len(ids) + 1} different values. Is it an image?"
                side.ids[path], side.segments[path] = ids, volume.segments
                for remark in volume.remarks:
                    remarks[remark].append(path.name)
        except UserError as error:
            return str(error)
        return None

    if problems := list(filter(None, in_threads(look, pairs))):
        raise Problems(problems)
    for remark, files in remarks.items():
        log.warning("%s This concerns %s.", remark, listing(sorted(set(files)), most=4))
    return sides


def _as_segments(
    classes: Mapping[int, str],
    references: Mapping[Path, Mapping[int, Segments]],
    aliases: Mapping[str, str],
) -> dict[int, Segments]:
    """A run's classes, if it trained on segments that are named like the references'."""
    segments = {label: frozenset(name.split(OVERLAP)) for label, name in classes.items()}
    shared = segment_names([segments]) & segment_names(references.values(), aliases)
    return segments if shared else {}


def _legend(
    preds: _Side,
    truths: _Side,
    run_segments: Mapping[int, Segments],
    declared: DatasetJson,
    is_choice: bool,
) -> Legend:
    ours = {path: own or run_segments for path, own in preds.segments.items()}
    files = dict(sorted(truths.segments.items())) | dict(sorted(ours.items()))
    chosen = [name for names in run_segments.values() if len(names) == 1 for name in names]
    declared_names = {name.casefold() for name in declared.label_names.values()}
    if is_choice and declared_names & segment_names(files.values()):
        chosen = list(declared.label_names.values())
    legend = make_legend(files, declared.label_names, chosen, declared.aliases)
    ids = preds.ids | truths.ids
    unnamed = [path for path, segments in files.items() if ids[path] and not segments]
    if unnamed and legend.is_arbitrary and not all(ids[path] == {WHITE} for path in unnamed):
        raise UserError(
            f"{unnamed[0]} numbers its classes, and other label maps name them. Say which is "
            f"which: classes=[{','.join(legend.regions or legend.names.values())}] for 1, 2, ..."
        )
    return legend


def _scheme(
    legend: Legend, declared: DatasetJson, predicted: LabelScheme, is_choice: bool
) -> tuple[LabelScheme, Mapping[int, int]]:
    """The classes to score, and the references' id for each of the run's that differs."""
    if legend.names:
        scheme = LabelScheme.declared(legend.names, legend.regions, declared.ignore_label)
        return scheme.select(legend.chosen) if legend.chosen else scheme, {}
    scheme = LabelScheme.declared(declared.label_names, declared.regions, declared.ignore_label)
    if renumbering := _match_classes(predicted.classes, scheme.classes):
        return _narrowed(scheme, list(renumbering.values())), renumbering
    if predicted.classes and not is_choice:
        return replace(predicted, ignore=scheme.ignore), {}
    return scheme, {}


def _match_classes(
    predicted: Mapping[int, str], reference: Mapping[int, str]
) -> dict[int, int] | None:
    """A run's ids to the reference's, by name. None unless one side has all the other's names."""
    ids = {name.lower(): label for label, name in reference.items()}
    shared = {label: ids[name.lower()] for label, name in predicted.items() if name.lower() in ids}
    return shared if len(shared) == min(len(predicted), len(reference)) else None


def _narrowed(scheme: LabelScheme, ids: Sequence[int]) -> LabelScheme:
    regions = {name: parts for name, parts in scheme.regions.items() if set(parts) <= set(ids)}
    return replace(scheme, classes={label: scheme.classes[label] for label in ids}, regions=regions)


def _only_class(scheme: LabelScheme, preds: _Side, truths: _Side) -> int | None:
    """The one class of binary masks, of which some may be 0/1 and others 0/255."""
    plain = [ids for s in (preds, truths) for p, ids in s.ids.items() if ids and not s.segments[p]]
    if scheme.ignore or len(scheme.classes) > 1 or any(ids not in ({1}, {WHITE}) for ids in plain):
        return None
    is_named = any(segments for side in (preds, truths) for segments in side.segments.values())
    if scheme.classes:
        return next((label for label in scheme.classes if is_named or label in (1, WHITE)), None)
    check_binary_conventions(truths.ids, "Name their one class, as in classes=[lesion]")
    return min(truths.all_ids or preds.all_ids, default=None)


def _covering(scheme: LabelScheme, ids: set[int]) -> LabelScheme:
    """Without names, every id is a class."""
    ids = ids - {scheme.ignore}
    if not scheme.classes:
        return replace(scheme, classes={label: str(label) for label in sorted(ids) or [1]})
    if others := sorted(ids - scheme.classes.keys()):
        log.warning(
            "Label ids outside the classes are not scored: %s.", listing([*map(str, others)])
        )
    return scheme


def _renumbered(labels: np.ndarray, new_ids: Mapping[int, int]) -> np.ndarray:
    if all(old == new for old, new in new_ids.items()):
        return labels
    return np.array([0, *new_ids.values()], np.uint16)[class_indices(labels, new_ids)]


def _read_pair(pair: Pair, by_index: bool) -> tuple[Volume, Volume]:
    """The reference gives the grid, unless it is contours or has been cropped."""
    if volume_name(pair.truth) and not pair.more_truths:
        truth = read_labels(pair.truth)
        pred = read_labels(pair.pred, like=None if volume_name(pair.pred) else truth)
    else:
        pred = read_labels(pair.pred)
        truth = read_labels(pair.truth, like=pred, more=pair.more_truths)
    if truth.source.cropped and truth.array.size < pred.array.size:
        truth = aligned_to(truth, pred)
    if by_index:
        pred = replace(pred, affine=None, spacing_mm=None)
    elif pred.affine is not None and truth.affine is not None:
        # A map made from an ACDC scan's affine alone has lost the spacing, but not its place.
        lost = np.allclose(pred.spacing_mm or 0, 1) and np.allclose(pred.affine, truth.affine)
        pred = replace(pred, spacing_mm=None) if lost else pred
    truth = truth.sliced("coarsest")
    try:
        return aligned_to(pred, truth), truth
    except UserError as error:
        if by_index or pred.source.shape != truth.source.shape:
            raise
        raise UserError(f"{error} If only the header is wrong, add by_index=true.") from None
