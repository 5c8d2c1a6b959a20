"""Each level's kernel and stride, and the gradients that bf16 gives with them."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from segexp import UNet
from segexp.models.foreign import Foreign
from segexp.models.layers import Level, convolutions
from segexp.models.unet import Head
from segexp.specs.geometry import Geometry

FLAT, CUBE, PLANE, ALL = (1, 3, 3), (3, 3, 3), (1, 2, 2), (2, 2, 2)


@pytest.mark.parametrize(
    ("anisotropy", "patch", "kernels", "strides"),
    [
        (1.0, (64, 64, 64), [CUBE] * 4, [ALL] * 4),
        (3.2, (20, 256, 224), [FLAT, CUBE, CUBE, CUBE], [PLANE, ALL, ALL, PLANE]),
        (6.4, (10, 128, 128), [FLAT, FLAT, CUBE, CUBE], [PLANE, PLANE, ALL, PLANE]),
        (0.3, (64, 32, 32), [CUBE] * 4, [(2, 1, 1), ALL, ALL, ALL]),
        (1.0, (2, 16, 32), [FLAT] * 4, [PLANE, PLANE, (1, 1, 2), (1, 1, 1)]),
    ],
)
def test_thick_slices_wait_and_short_axes_stop(anisotropy, patch, kernels, strides):
    levels = Geometry(3, anisotropy, patch).levels(4)
    assert [level.kernel for level in levels] == kernels
    assert [level.stride for level in levels] == strides


def test_flat_levels_count_from_below_the_stem():
    network = UNet(depth=3, channels=4, stem="patch", spatial_dims=3, flat_levels=1)
    kernels = [conv.kernel_size for conv in convolutions(network.encoder)]
    assert kernels == [(4, 4, 4), FLAT, FLAT, CUBE, CUBE, CUBE, CUBE]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.floats(0.1, 20), st.tuples(st.integers(2, 200), st.integers(8, 300), st.integers(8, 300)))
def test_no_kernel_is_deeper_than_its_map(anisotropy, patch):
    for level in Geometry(3, anisotropy, patch).levels(8):
        size = [side / scale for side, scale in zip(patch, level.scale, strict=True)]
        assert all(side >= kernel for side, kernel in zip(size, level.kernel, strict=True))


@pytest.mark.parametrize("scale", [ALL, PLANE, (2, 1, 2)])
def test_the_head_is_a_transposed_convolution(scale):
    head = Head(Level(3), 5, 3, scale, sigmoid=False)
    x, kernel = torch.randn(2, 5, 3, 4, 6), head.conv.weight.view(3, *scale, 5).movedim(-1, 0)
    nn.init.zeros_(head.conv.bias)
    torch.testing.assert_close(head(x), torch.conv_transpose3d(x, kernel, stride=scale))


def worst_gradient_error(network, shape):
    """Of any kernel under bf16, relative to float32."""
    images, gradients = torch.randn(shape, generator=torch.Generator().manual_seed(0)), []
    for bf16 in (False, True):
        one = copy.deepcopy(network).place("cpu")
        with torch.autocast("cpu", enabled=bf16):
            loss = one(images).float().square().sum()
        gradients.append(torch.autograd.grad(loss, [conv.weight for conv in convolutions(one)]))
    errors = [(half - full).norm() / full.norm() for full, half in zip(*gradients, strict=True)]
    return float(torch.stack(errors).max())


@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize("slices", [2, 8, 16])
def test_bf16_gradients_are_right_at_every_level(slices, planned):
    """Without a plan, some level's map is two slices deep."""
    size = (slices, 32, 32)
    smooth = {"norm": "none", "activation": "silu", "downsampling": "conv"}
    network = UNet(depth=4, channels=16, spatial_dims=3, patch_size=size * planned, **smooth)
    assert worst_gradient_error(network, (2, 1, *size)) < 0.05


@pytest.mark.parametrize(("slices", "kernel", "dilation"), [(2, 3, 1), (4, 5, 1), (4, 3, 2)])
def test_bf16_gradients_are_right_in_anyones_network(slices, kernel, dilation):
    body = nn.Conv3d(32, 32, kernel, padding="same", dilation=dilation)
    assert worst_gradient_error(Foreign(body), (2, 32, slices, 6, 6)) < 0.05
