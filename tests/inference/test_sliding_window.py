import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from segexp.data.labels import places_among
from segexp.inference.sliding_window import interpolated, slide, sliding_window


def swayed_by_the_whole_window(images):
    """Every window gives a voxel another value, so that the weights matter."""
    axes = tuple(range(2, images.ndim))
    return (images - images.mean(axes, keepdim=True)).cumsum(-1).cumsum(2).softmax(1)


@pytest.mark.parametrize("pixels_per_pass", [0, 10_000, 2**22])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((20, 30, 16), (8, 12, 16)), ((6, 24, 25), (6, 16, 10)), ((32, 18), (16, 12))],
)
def test_windows_blend_as_monais_do(shape, size, pixels_per_pass):
    from monai.data.utils import compute_importance_map
    from monai.inferers import sliding_window_inference

    images = torch.randn(2, 3, *shape, generator=torch.Generator().manual_seed(0))
    # MONAI's own bells, without the floor that it puts under their product.
    bells = [compute_importance_map((side,), "gaussian", 1 / 6) for side in size]
    weights = torch.stack(torch.meshgrid(*bells, indexing="ij")).prod(0)
    expected = sliding_window_inference(
        images, size, 1, swayed_by_the_whole_window, overlap=0.5, roi_weight_map=weights
    )
    found = sliding_window(swayed_by_the_whole_window, images, size, pixels_per_pass)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("seed", range(20))
def test_streamed_slices_are_those_of_interpolating_the_whole_volume(seed):
    rng = np.random.default_rng(seed)
    old, new, stretch, part = rng.integers(1, (30, 30, 9, 9)).tolist()
    new = old if seed % 4 == 0 else new
    volume = torch.from_numpy(rng.random((old, 2, 3, 4), np.float32))
    places = np.split(places_among(old, new), range(part, new, part))
    found = torch.cat(list(interpolated(iter(volume.split(stretch)), places)))
    expected = F.interpolate(volume.movedim(0, 1)[None], (new, 3, 4), mode="trilinear")
    torch.testing.assert_close(found, expected[0].movedim(1, 0))


def test_a_longer_scan_holds_no_more_probabilities():
    def most_bytes_held(length):
        storages, most = weakref.WeakSet(), 0

        def watched(stretches):
            for stretch in stretches:
                storages.add(stretch.untyped_storage())
                yield stretch

        stretches = slide(
            lambda slab: slab.expand(-1, 9, -1, -1), torch.ones(length, 1, 4, 4), 8, -4
        )
        places = np.array_split(places_among(length, 2 * length), length // 2)
        for _ in watched(interpolated(watched(stretches), places)):
            most = max(most, sum(storage.nbytes() for storage in storages))
        return most

    assert 0 < most_bytes_held(400) == most_bytes_held(40)
