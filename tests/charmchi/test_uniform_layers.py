import copy

import pytest
import torch
from torch import nn

from segexp import UNet
from segexp.errors import UserError
from segexp.models.init import SCHEMES
from segexp.models.uniform import UniformConv


def uniform_layers(network):
    return [layer for layer in network.modules() if isinstance(layer, UniformConv)]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("as_views", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 5, 7, 12), (3, 32, 16, 9)])
def test_the_box_of_the_channel_sum_equals_the_dense_convolution(shape, as_views, stride):
    torch.manual_seed(0)
    layer = UniformConv(nn.Conv2d(shape[1], 6, 3, stride, 1), 1 / 9, as_views)
    images = torch.randn(shape, requires_grad=True)
    fast = layer(images)
    dense = torch.conv2d(images, torch.full((6, shape[1], 3, 3), 1 / 9), stride=stride, padding=1)
    torch.testing.assert_close(fast, dense)
    upstream = torch.randn_like(dense)
    torch.testing.assert_close(*(torch.autograd.grad(y, images, upstream) for y in (fast, dense)))


@pytest.mark.parametrize("kernel", [(1, 3, 3), (3, 3, 3)])
def test_in_3d_it_has_the_levels_kernel(kernel):
    layer, images = UniformConv(nn.Conv3d(2, 6, kernel), 0.1), torch.randn(2, 2, 4, 7, 5)
    dense = torch.conv3d(images, torch.full((6, 2, *kernel), 0.1), padding="same")
    torch.testing.assert_close(layer(images), dense)
    network = UNet(
        depth=3, channels=4, norm="none", uniform_layers=4, spatial_dims=3, flat_levels=1
    )
    sums = [
        float(fixed.weight[0].sum()) for fixed in network.modules() if type(fixed) is UniformConv
    ]
    assert sums == pytest.approx([1] * 4)
    assert network(torch.randn(1, 1, 5, 9, 9)).shape == (1, 2, 5, 9, 9)


@pytest.mark.parametrize(
    "choices",
    [
        {"norm": "none"},
        {"norm": "none", "uniform_layers": 6, "downsampling": "avgpool", "activation": "gelu"},
        {"norm": "none", "uniform_layers": 3, "stem": "patch", "lateral": "add"},
        {"norm": "none", "skip": "projection", "downsampling": "conv", "activation": "leaky_relu"},
        {"norm": "none", "uniform_layers": 1, "stem": "conv", "lateral": "attention"},
        {"norm": "batch", "skip": "repeat"},
        {"norm": "group", "width": 2},
    ],
    ids=str,
)
def test_any_unet_computes_what_its_dense_twin_does(choices):
    torch.manual_seed(0)
    choices = {"depth": 3, "channels": 4, "uniform_layers": 4} | choices
    fast = UNet(2, 3, **choices).double()
    dense = UNet(2, 3, **choices | {"uniform_layers": 0}).double()
    dense.load_state_dict(fast.state_dict())
    assert len(uniform_layers(fast)) == choices["uniform_layers"]
    images = torch.randn(2, 2, 24, 16).double()
    outputs = [network(images) for network in (fast, dense)]
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    for output in outputs:
        output.square().mean().backward()
    for name, parameter in fast.named_parameters():
        if parameter.requires_grad:
            expected = dense.get_parameter(name).grad
            torch.testing.assert_close(parameter.grad, expected, rtol=1e-3, atol=1e-4)


def test_autocast_gives_the_type_that_a_convolution_would():
    layer = UniformConv(nn.Conv2d(4, 4, 3), 1 / 9)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.ones(1, 4, 5, 5)).dtype == torch.bfloat16


@pytest.mark.parametrize(("weight", "gain"), [("literal", 65_536), ("fan_in", 1)])
def test_the_gain_of_the_first_four_layers(weight, gain):
    encoder = UNet(depth=2, norm="none", uniform_layers=4, uniform_weight=weight).encoder
    features = encoder(torch.ones(1, 1, 32, 32))[-1]
    torch.testing.assert_close(features[0, :, 8, 8], torch.full((64,), float(gain)))


@pytest.mark.parametrize("init", SCHEMES)
def test_no_initialisation_touches_them(init):
    network = UNet(depth=2, channels=4, norm="none", uniform_layers=3, init=init)
    for layer in uniform_layers(copy.deepcopy(network)):
        assert (layer.weight == 1 / (9 * layer.in_channels)).all()
        assert not layer.bias.any()
        assert not any(parameter.requires_grad for parameter in layer.parameters())


def test_more_layers_than_the_encoder_has_are_refused():
    with pytest.raises(UserError, match="only 4 3x3 convolutions"):
        UNet(depth=2, uniform_layers=5)
