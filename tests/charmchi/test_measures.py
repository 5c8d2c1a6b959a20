"""Each measure on a planted case whose answer is known."""

import numpy as np
import pytest
import torch
from torch import nn

from segexp import UNet
from segexp.analysis import spectra
from segexp.analysis.disagreement import Disagreement, count_slices, slice_positions, with_sizes
from segexp.analysis.filters import EACH_KERNEL, WHOLE_LAYER, similarity
from segexp.models.anatomy import trace_layers
from segexp.training.callbacks.gradients import BIN_EDGES, Flow

LV = {"lv": [1]}
SOBEL = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])


def box_gain(side):
    line = np.abs(1 + 2 * np.cos(2 * np.pi * spectra.frequencies(side))) / 3
    return np.outer(line, line)


def test_a_box_kernel_has_the_analytic_spectrum():
    expected, layer = box_gain(spectra.RESPONSE_SIDE), torch.full((4, 2, 3, 3), 1 / 9)
    np.testing.assert_allclose(spectra.frequency_response(layer)[3, 1], expected, atol=1e-6)
    np.testing.assert_allclose(spectra.mean_response(layer), expected, atol=1e-6)
    np.testing.assert_allclose(spectra.box_response((3, 3)), expected, atol=1e-6)


def test_the_mean_response_is_that_of_every_kernel():
    weight = torch.randn(6, 5, 4, 4, generator=torch.Generator().manual_seed(0)) + 0.3
    brute_force = np.sqrt((spectra.frequency_response(weight) ** 2).mean((0, 1)))
    np.testing.assert_allclose(spectra.mean_response(weight), brute_force)


def test_noise_through_a_box_filter_shows_its_spectrum():
    noise = torch.randn(1024, 1, 34, 34, generator=torch.Generator().manual_seed(0))
    maps = nn.functional.avg_pool2d(noise, 3, 1)[:, 0]
    gain = spectra.spectrum(maps).square().mean(0).sqrt().numpy()
    away_from_the_mean = np.abs(spectra.frequencies(32)) > 0.05
    np.testing.assert_allclose(
        (gain / gain.max())[away_from_the_mean], box_gain(32)[away_from_the_mean], atol=0.07
    )


@pytest.mark.parametrize(("cycles_per_pixel", "share"), [(0.0625, 0), (0.375, 1)])
def test_fine_detail_in_a_feature_map(cycles_per_pixel, share):
    wave = torch.sin(2 * torch.pi * cycles_per_pixel * torch.arange(64)).expand(48, 64)
    found = spectra.describe_maps(torch.stack([torch.full_like(wave, 5), wave + 3]))
    assert found.high_frequency_share == pytest.approx(share, abs=1e-4)
    np.testing.assert_array_equal(found.maps[0], wave + 3)
    peak = found.spectra[0].max(0).argmax()
    assert abs(spectra.frequencies(64)[peak]) == cycles_per_pixel


def test_box_kernels_are_fully_similar_and_edge_detectors_not_at_all():
    gains = torch.tensor([[2.0, -2], [-0.5, 0.5]])[..., None, None]
    boxes, edges = similarity(gains * torch.ones(3, 3)), similarity(gains * SOBEL)
    assert (boxes.value, boxes.verdict) == (pytest.approx(1), "smoother")
    assert (edges.value, edges.verdict) == (0, "sharper")
    assert similarity(gains * torch.ones(3, 3), WHOLE_LAYER).value == 0
    assert similarity(torch.full((2, 2, 3, 3), 1 / 9), WHOLE_LAYER).value == pytest.approx(1)
    assert similarity(torch.zeros(2, 2, 3, 3)).verdict == "all zero"


@pytest.mark.parametrize("axes", [EACH_KERNEL, WHOLE_LAYER])
def test_random_layers_fall_in_the_chance_range_19_times_in_20(axes):
    layers = torch.randn(1000, 8, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    found = [similarity(weight, axes) for weight in layers]
    assert np.mean([one.verdict == "alike" for one in found]) == pytest.approx(0.95, abs=0.02)
    assert np.mean([one.value for one in found]) == pytest.approx(found[0].chance, rel=0.05)


def test_flow_of_known_gradients():
    gradient = torch.tensor([0, 2e-7, -3.0, 4.0])
    flow = Flow.of(torch.full((4,), 5.0), gradient)
    assert (flow + flow).measures() == pytest.approx(
        {"gradient_rms": 2.5, "weight_rms": 5, "gradient_to_weight": 0.5, "near_zero_share": 0.5}
    )
    np.testing.assert_array_equal(
        BIN_EDGES[np.flatnonzero(flow.histogram)], [-12, -6.75, 0.25, 0.5]
    )


def test_a_diverged_gradient_is_still_counted():
    flow = Flow.of(torch.ones(3), torch.tensor([torch.nan, torch.inf, 1e30]))
    assert flow.histogram[-1] == 3


@pytest.mark.parametrize("upsampling", ["transposed", "nearest"])
def test_tracing_places_the_layers_and_changes_nothing(upsampling):
    network = UNet(depth=2, channels=4, stem="patch", upsampling=upsampling)
    network.encoder.eval()
    modes = [module.training for module in network.modules()]
    layers = trace_layers(network, torch.ones(1, 1, 16, 16))
    assert " ".join(f"{layer.label}{layer.side[0]}{layer.level}" for layer in layers) == (
        "L1e1 L2e1 L3e1 L4e2 L5e2 U1d1 L6d1 L7d1 L8d1"
    )
    assert modes == [module.training for module in network.modules()]
    assert not any(v for k, v in network.state_dict().items() if k.endswith("batches_tracked"))


def test_a_heart_s_base_is_its_wider_end():
    areas = np.array([0, 90, 100, 80, 60, 30, 10, 0])
    expected = ["beyond the ends", *np.repeat(["base", "middle", "apex"], 2), "beyond the ends"]
    assert list(slice_positions(areas, cardiac=True)) == expected
    assert list(slice_positions(areas[::-1], cardiac=True)) == expected[::-1]
    assert slice_positions(areas[::-1], cardiac=False)[1] == "first third"
    assert set(slice_positions(0 * areas, cardiac=True)) == {"beyond the ends"}


def test_a_planted_disagreement_is_found_at_the_apex_and_in_small_structures():
    truth = np.zeros((6, 16, 16), np.uint8)
    for index, side in enumerate([12, 11, 9, 7, 3, 2]):
        truth[index, :side, :side] = 1
    misses_the_tip = truth * (np.arange(6) < 5)[:, None, None]
    frames = [
        count_slices(case, {"truth": truth, "a": truth, "b": b}, LV, (10, 2, 2), cardiac=True)
        for case, b in (("same", truth), ("differs", misses_the_tip))
    ]
    found = Disagreement(["lv"], with_sizes(frames), [], [])
    cases = found.by_case()
    assert list(cases["case"]) == ["differs", "same"]
    assert list(cases["dice_b"]) == pytest.approx([2 * 404 / (404 + 408), 1])
    positions = found.by("position").set_index("position")
    assert positions["disputed_share"].to_dict() == {"base": 0, "middle": 0, "apex": 1}
    assert positions.loc["apex", "agreement"] == pytest.approx(2 * 22 / (22 + 26))
    smallest = found.by("size").iloc[0]
    assert (smallest["size"], smallest["disputed_share"]) == ("0 to 36 mm²", 1)


def test_sizes_without_a_spacing_or_any_structure():
    empty = dict.fromkeys(("truth", "a", "b"), np.zeros((2, 4, 4), np.uint8))
    assert set(with_sizes([count_slices("x", empty, LV, None, False)])["size"]) == {"absent"}
    full = {name: labels + 1 for name, labels in empty.items()}
    assert set(with_sizes([count_slices("x", full, LV, None, False)])["size"]) == {"0 to 16 px"}


def test_a_region_counts_as_the_union_of_its_classes():
    truth = np.array([[[1, 1, 2, 2, 0]]], np.uint8)
    labels = {"truth": truth, "a": np.array([[[2, 2, 1, 0, 0]]], np.uint8), "b": truth}
    slices = count_slices("x", labels, {"whole": [1, 2]}, None, False)
    assert Disagreement([], with_sizes([slices]), [], []).by_case()["dice_a"][0] == 6 / 7
