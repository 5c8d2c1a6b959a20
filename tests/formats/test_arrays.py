import numpy as np
import pytest

from segexp.volumes.arrays import read_image


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["<f4", ">i2", "u1"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_an_npz_gives_its_values_however_they_are_stored(save, dtype, order, tmp_path):
    values = np.random.default_rng(0).integers(0, 200, (3, 8, 9))
    save(tmp_path / "odd.npz", image=values.astype(dtype, order=order))
    assert np.array_equal(read_image(tmp_path / "odd.npz").array.squeeze(), values)
