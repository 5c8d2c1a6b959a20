"""The label maps that a run keeps of its validation and test cases. Imports no torch.

They are compressed NIfTI in each scan's geometry and under the dataset's ids, whatever format the
scans have, so `evaluate pred=` and other tools take the folder as it is.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel import orientations

from segexp.errors import UserError
from segexp.records.folders import RunFolder
from segexp.records.formats import read_record, write_record
from segexp.records.ownership import Output
from segexp.records.predictions import PREDICTION_FILE, SYNTHETIC_RUN, SegmenterRecord
from segexp.volumes.volume import Volume

# Takes a case's name, its class indices, and the sliced image on whose grid they lie.
KeepLabelMap = Callable[[str, np.ndarray, Volume], None]

_AXES_NOTE = re.compile(r"stored (\w{3}), scored (\w{3})")


def archive_folder(run: RunFolder, split: str) -> Path:
    return run.path / "predictions" / split


@contextmanager
def keeping_label_maps(
    run: RunFolder, split: str, segmenter: SegmenterRecord
) -> Iterator[KeepLabelMap]:
    """The label maps given to the yielded function replace the split's when the block succeeds."""
    ids = [0, *segmenter.classes]
    id_of_index = np.array(ids, np.min_scalar_type(max(ids)))
    caveat = f" {SYNTHETIC_RUN}" if segmenter.synthetic else ""
    # Published from above, so that a `predict` into the folder does not take these for its own.
    output = Output(
        archive_folder(run, split).parent, f"{split}/{PREDICTION_FILE}", is_default=True
    )
    with output.draft() as draft:
        (folder := draft / split).mkdir()

        def keep(case: str, indices: np.ndarray, image: Volume) -> None:
            nifti = _as_nifti(replace(image, array=id_of_index[indices][None]), caveat)
            (folder / _file_name(case)).write_bytes(igzip.compress(nifti.to_bytes(), 2, mtime=0))

        yield keep
        write_record(folder / PREDICTION_FILE, segmenter)


def read_label_map(run: RunFolder, split: str, case: str) -> np.ndarray | None:
    """Class indices as they were scored, (slices, rows, columns). None if the run kept none."""
    path = archive_folder(run, split) / _file_name(case)
    if not path.is_file():
        return None
    ids = list(read_record(path.with_name(PREDICTION_FILE), SegmenterRecord).classes)
    index_of_id = np.zeros(max(ids) + 1, np.uint8)
    index_of_id[ids] = range(1, len(ids) + 1)
    try:
        nifti = nib.Nifti1Image.from_bytes(igzip.decompress(path.read_bytes()))
        (axes,) = _AXES_NOTE.findall(nifti.header["descrip"].item().decode())
        turn = orientations.ornt_transform(*map(orientations.axcodes2ornt, axes))
        return index_of_id[orientations.apply_orientation(np.asarray(nifti.dataobj), turn)]
    except Exception as error:  # on damaged bytes, these parsers raise a dozen unrelated kinds
        raise UserError(f"{path} is damaged or was edited. Delete it.") from error


def _as_nifti(labels: Volume, caveat: str) -> nib.Nifti1Image:
    if labels.affine is not None:
        stored = labels.reoriented(labels.source.axes)
    else:  # columns, rows and then slices, as ITK converts a picture or an array
        stored = labels.reoriented(
            labels.source.axes[::-1] if labels.source.slices_first else "LPS"
        )
    nifti = nib.Nifti1Image(stored.array[0], None)
    if stored.affine is not None:
        nifti.header.set_sform(stored.affine, "aligned")
    if stored.spacing_mm:
        nifti.header.set_zooms(stored.spacing_mm)
        nifti.header.set_xyzt_units("mm")
    nifti.header["descrip"] = f"segexp labels, stored {stored.axes}, scored {labels.axes}.{caveat}"
    return nifti


def _file_name(case: str) -> str:
    return re.sub(r"^\.|[/\\%]", lambda found: f"%{ord(found[0]):02X}", case) + ".nii.gz"
