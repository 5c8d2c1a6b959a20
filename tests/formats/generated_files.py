"""Tiny synthetic files in each format, written by other means than segexp's."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pydicom
import SimpleITK as sitk
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, RTStructureSetStorage, generate_uid

from segexp import evaluate

FLIP = np.diag([-1.0, -1, 1, 1])
IDENTIFYING = {
    "PatientName": "Quillfeather^Zebedee",
    "PatientID": "MRN77345612",
    "PatientBirthDate": "19370612",
    "AccessionNumber": "ACC99120034",
    "InstitutionName": "Saint Xylophone",
    "StudyDate": "20190417",
    "SeriesDescription": "for Dr Wobblethorpe",
}


def made(path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def disc(seed=0, shape=(40, 48)):
    """A picture with a bright disc, and where the disc is."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(shape)
    mask = np.hypot(rows - rng.uniform(14, 24), columns - rng.uniform(14, 30)) < 9
    return (rng.normal(60, 6, shape) + 120 * mask).astype(np.uint8), mask


def save_picture(path, array, mode=None, **options):
    picture = Image.fromarray(array)
    (picture.convert(mode) if mode else picture).save(made(path), **options)
    return Path(path)


def save_itk(path, array, affine, **fields):
    """`array` is (x, y, z), with layers on a fourth axis."""
    image = sitk.GetImageFromArray(array.swapaxes(0, 2), isVector=array.ndim == 4)
    steps, origin = (FLIP @ affine)[:3, :3], (FLIP @ affine)[:3, 3]
    spacing = np.linalg.norm(steps, axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(origin.tolist())
    image.SetDirection((steps / spacing).ravel().tolist())
    for key, value in fields.items():
        image.SetMetaData(key, str(value))
    sitk.WriteImage(image, str(made(path)))
    return Path(path)


def save_slicer(path, layers, affine, segments):
    """`segments` maps names to (layer, value)."""
    fields = {}
    for number, (name, (layer, value)) in enumerate(segments.items()):
        fields[f"Segment{number}_Name"] = name
        fields[f"Segment{number}_Layer"] = layer
        fields[f"Segment{number}_LabelValue"] = value
    return save_itk(path, layers.astype(np.uint8), affine, **fields)


def instance(sop_class, **fields):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.update({"SOPClassUID": sop_class, "SOPInstanceUID": generate_uid()})
    dataset.update(
        IDENTIFYING | {"PatientSex": "O", "StudyID": "1", "StudyTime": "120000"} | fields
    )
    return dataset


def series(array, affine, intercept=0, **fields):
    """A DICOM slice for each z of (x, y, z)."""
    to_patient = FLIP @ affine
    spacing = np.linalg.norm(to_patient[:3, :3], axis=0)
    uids = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    shared = {key: generate_uid() for key in uids} | {"Modality": "MR", "SeriesNumber": 1}
    slices = []
    for z in range(array.shape[2]):
        one = instance(CTImageStorage, **shared | {"InstanceNumber": z + 1} | fields)
        one.ImagePositionPatient = (to_patient @ [0, 0, z, 1])[:3].round(6).tolist()
        one.ImageOrientationPatient = (to_patient[:3, :2] / spacing[:2]).T.ravel().round(8).tolist()
        one.PixelSpacing = spacing[[1, 0]].round(6).tolist()
        one.SliceThickness = round(spacing[2], 6)
        one.RescaleSlope, one.RescaleIntercept = 1, intercept
        stored = np.ascontiguousarray(array[..., z].T - intercept, np.int16)
        one.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
        slices.append(one)
    return slices


def save_dicom(folder, datasets, prefix="IM"):
    """Under names without a suffix, whose order says nothing."""
    numbers = np.random.default_rng(0).permutation(len(datasets))
    paths = [made(Path(folder) / f"{prefix}{number}") for number in numbers]
    for path, dataset in zip(paths, datasets, strict=True):
        pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    return paths


def item(**fields):
    dataset = Dataset()
    dataset.update(fields)
    return dataset


def rtstruct(slices, affine, boxes):
    """`boxes` maps names to lists of index ranges, ((x0, x1), (y0, y1), (z0, z1))."""
    drawn_on = item(SeriesInstanceUID=slices[0].SeriesInstanceUID)
    study = item(RTReferencedSeriesSequence=[drawn_on])
    dataset = instance(RTStructureSetStorage, Modality="RTSTRUCT", SeriesInstanceUID=generate_uid())
    dataset.ReferencedFrameOfReferenceSequence = [item(RTReferencedStudySequence=[study])]
    dataset.StructureSetROISequence, dataset.ROIContourSequence = [], []
    for number, (name, ranges) in enumerate(boxes.items(), start=1):
        contours = []
        for (x0, x1), (y0, y1), depth in ranges:
            for z in range(*depth):
                corners = [
                    (x - 0.5, y - 0.5, z) for x, y in ((x0, y0), (x1, y0), (x1, y1), (x0, y1))
                ]
                points = nib.affines.apply_affine(FLIP @ affine, corners).ravel().round(4).tolist()
                contours.append(item(ContourGeometricType="CLOSED_PLANAR", ContourData=points))
        dataset.StructureSetROISequence.append(item(ROINumber=number, ROIName=name))
        dataset.ROIContourSequence.append(
            item(ReferencedROINumber=number, ContourSequence=contours)
        )
    return dataset


def evaluated(*options, pred="pred", truth="truth"):
    """The rows of `evaluate`'s table."""
    assert evaluate.main([f"pred={pred}", f"truth={truth}", "output=scores", *options]) == 0
    return pd.read_csv("scores/cases.csv", dtype={"class": str, "case": str})


def save_run_record(folder, classes):
    fields = {"runs": ["r"], "dataset": "d", "synthetic": False, "classes": classes}
    record = fields | {"flips": False, "largest_component": False}
    made(Path(folder, "prediction.json")).write_text(json.dumps(record))


def all_labels(dataset):
    return {case.name: dataset.read(case)[1] for case in dataset.cases("all")}
