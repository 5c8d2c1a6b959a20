from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from segexp.errors import UserError
from segexp.inference.archive import archive_folder, keeping_label_maps, read_label_map
from segexp.records.folders import RunFolder
from segexp.records.predictions import SegmenterRecord
from segexp.volumes.formats import read_volume
from segexp.volumes.volume import aligned_to

RUN = RunFolder(Path("run"))
RECORD = SegmenterRecord(
    runs=[],
    dataset="any",
    synthetic=False,
    classes={200: "a", 3: "b"},
    flips=False,
    largest_component=False,
)


def write_reference(kind, ids):
    if kind == "png":
        Image.fromarray(ids[0]).save(path := Path("case.png"))
    elif kind == "npz":
        np.savez(path := Path("case.npz"), image=ids)
    else:
        affines = {
            "oblique": nib.affines.from_matvec(nib.eulerangles.euler2mat(2, 0.2) * (7, 3, 2)),
            "unit sform": np.diag([-1.0, -1, 1, 1]),
            "unplaced": None,
        }
        nifti = nib.Nifti1Image(ids, affines[kind])
        nifti.header.set_zooms((7, 3, 2))
        nib.save(nifti, path := Path("case.nii"))
    return path


@pytest.mark.parametrize("kind", ["oblique", "unit sform", "unplaced", "npz", "png"])
def test_a_kept_label_map_reads_back_as_scored_and_lies_on_its_reference(kind):
    ids = np.random.default_rng(0).choice(np.uint8([0, 3, 200]), (4, 5, 6))
    reference = read_volume(write_reference(kind, ids))
    image = reference.sliced("coarsest")
    indices = np.select([image.array[0] == 200, image.array[0] == 3], [1, 2]).astype(np.uint8)
    with keeping_label_maps(RUN, "val", RECORD) as keep:
        keep("../肝 1", indices, image)
    assert np.array_equal(read_label_map(RUN, "val", "../肝 1"), indices)
    (path,) = archive_folder(RUN, "val").glob("*.nii.gz")
    assert np.array_equal(aligned_to(read_volume(path, "label"), reference).array, reference.array)
    if reference.has_geometry:
        assert np.array_equal(nib.load(path).dataobj, ids)

    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(UserError, match="damaged"):
        read_label_map(RUN, "val", "../肝 1")
    assert read_label_map(RUN, "test", "../肝 1") is None
