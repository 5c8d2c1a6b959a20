"""What segexp takes from a DICOM header. Whatever could identify a patient is only ever hashed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from segexp.errors import UserError, import_extra
from segexp.volumes import limits

SUFFIXES = (".dcm", ".dicom", ".ima")

_PROJECTIONS = ("CR", "DX", "MG", "US", "XA", "RF", "OP", "PX", "IO", "ES", "XC")
_TIME_KEYS = ("TemporalPositionIdentifier", "TriggerTime", "EchoNumbers", "InstanceNumber")

Kind = Literal["slices", "picture", "labels", "other"]


@dataclass(frozen=True)
class Plane:
    """Where one image lies, in DICOM's coordinates: millimetres towards left, back and head."""

    position: np.ndarray  # of the first pixel's centre
    steps: np.ndarray  # (2, 3): to the next column, and to the next row
    slope: float
    intercept: float
    time: tuple[float, ...]  # orders the images of one position

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.steps)
        return normal / np.linalg.norm(normal)


@dataclass(frozen=True)
class Header:
    path: Path
    kind: Kind
    patient: str  # this and the next four are hashes, and empty where the file has none
    series: str
    image: str
    space: str  # the frame of reference
    drawn_on: frozenset[str]  # for labels: the series
    number: int | None  # of the series
    size: tuple[int, int]  # rows and columns
    planes: tuple[Plane, ...]


def are_alike(steps: np.ndarray, other: np.ndarray) -> bool:
    """Whether planes with these steps are parallel, and have pixels of the same size."""
    return bool(np.abs(steps - other).max() < 2e-3 * np.abs(other).max())


def is_dicom(path: Path) -> bool:
    """By its content, since scanners name files as they like. Old files lack the mark."""
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def file_stem(path: Path) -> str:
    return path.stem if path.suffix.lower() in SUFFIXES else path.name


@contextmanager
def opened(path: Path, *, pixels: bool = True) -> Iterator[Any]:
    """pydicom converts values on first use, so damage can show anywhere in the block."""
    pydicom = import_extra("pydicom", "dicom")
    with limits.naming_failures(path, quote_cause=False):
        dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:
            if "Modality" not in dataset:
                raise ValueError("not DICOM")
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        yield dataset


def read_header(path: Path) -> Header:
    with opened(path, pixels=False) as dataset:
        kind = kind_of(dataset)
        return Header(
            path,
            kind,
            patient=_hashed(dataset, "PatientID") or _hashed(dataset, "PatientName"),
            series=_hashed(dataset, "SeriesInstanceUID"),
            image=_hashed(dataset, "SOPInstanceUID"),
            space=_hashed(dataset, "FrameOfReferenceUID"),
            drawn_on=frozenset(_referenced_series(dataset) if kind == "labels" else ()),
            number=dataset.get("SeriesNumber"),
            size=(dataset.get("Rows", 0), dataset.get("Columns", 0)),
            planes=planes_of(dataset) if kind == "slices" else (),
        )


def kind_of(dataset: Any) -> Kind:
    modality = dataset.get("Modality")
    if modality in ("RTSTRUCT", "SEG"):
        return "labels"
    if "Rows" not in dataset or modality == "RTDOSE":
        return "other"
    if "PerFrameFunctionalGroupsSequence" in dataset:
        return "slices"
    if frame_count(dataset) > 1:
        return "other"
    if modality in _PROJECTIONS:
        return "picture"
    is_placed = "ImagePositionPatient" in dataset and "ImageOrientationPatient" in dataset
    return "slices" if is_placed and dataset.get("SamplesPerPixel", 1) == 1 else "other"


def frame_count(dataset: Any) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def stored_type(dataset: Any) -> str:
    if "PixelData" not in dataset:  # it has floats instead
        return "f4"
    return f"{'i' if dataset.PixelRepresentation else 'u'}{max(dataset.BitsAllocated // 8, 1)}"


def planes_of(dataset: Any) -> tuple[Plane, ...]:
    """One, or one for each frame of an enhanced file."""
    if "PerFrameFunctionalGroupsSequence" not in dataset:
        time = tuple(float(_first(dataset.get(key)) or 0) for key in _TIME_KEYS)
        return (_plane(dataset, dataset, dataset, dataset, time),)
    planes = []
    for index in range(len(dataset.PerFrameFunctionalGroupsSequence)):
        names = ("PlanePosition", "PlaneOrientation", "PixelMeasures", "PixelValueTransformation")
        position, orientation, measures, rescale = (frame_group(dataset, index, n) for n in names)
        time = (
            frame_group(dataset, index, "FrameContent").get("TemporalPositionIndex") or 0,
            frame_group(dataset, index, "CardiacSynchronization").get(
                "NominalCardiacTriggerDelayTime", 0
            ),
            dataset.get("InstanceNumber") or 0,
            index,
        )
        planes.append(_plane(position, orientation, measures, rescale, time))
    return tuple(planes)


def frame_group(dataset: Any, index: int, name: str) -> Any:
    """An enhanced file states each group of values for one frame, or once for all."""
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    for groups in (dataset.PerFrameFunctionalGroupsSequence[index], *shared):
        if items := groups.get(f"{name}Sequence"):
            return items[0]
    return {}


def decoded(path: Path, dataset: Any) -> np.ndarray:
    """The stored values, (frames, rows, columns), with colour on a fourth axis."""
    pixels = import_extra("pydicom.pixels", "dicom")
    syntax, count = dataset.file_meta.TransferSyntaxUID, frame_count(dataset)
    limits.check_size(path, (count, dataset.Rows, dataset.Columns))
    if syntax.is_compressed and not pixels.get_decoder(syntax).is_available:
        raise UserError(
            f"{path} is compressed as {syntax.name}, which needs a decoder. Install it from the "
            "segexp folder: pip install '.[dicom]'"
        )
    with limits.naming_failures(path, quote_cause=False):
        values = pixels.pixel_array(dataset)
    return values if count > 1 else values[None]


def _plane(
    position: Any, orientation: Any, measures: Any, rescale: Any, time: tuple[float, ...]
) -> Plane:
    across, down = np.array(orientation.ImageOrientationPatient[:], float).reshape(2, 3)
    row_mm, column_mm = map(float, measures.PixelSpacing)
    return Plane(
        np.array(position.ImagePositionPatient[:], float).reshape(3),
        np.array([across * column_mm, down * row_mm]),
        float(rescale.get("RescaleSlope") or 1),
        float(rescale.get("RescaleIntercept") or 0),
        time,
    )


def _first(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float | str) else value[0]


def _hashed(dataset: Any, keyword: str) -> str:
    """From the raw bytes: pydicom would quote a malformed value in a warning."""
    value = dataset.get_item(keyword).value if keyword in dataset else None
    text = bytes(value or b"").strip(b"\0 ")
    return xxhash.xxh3_64_hexdigest(text) if text else ""


def _referenced_series(dataset: Any) -> Iterator[str]:
    references = list(dataset.get("ReferencedSeriesSequence", []))
    for space in dataset.get("ReferencedFrameOfReferenceSequence", []):
        for study in space.get("RTReferencedStudySequence", []):
            references += study.get("RTReferencedSeriesSequence", [])
    return filter(None, (_hashed(reference, "SeriesInstanceUID") for reference in references))
