import pytest
import torch
from torch import nn

from segexp import UNet
from segexp.models.init import initialise, start_heads_at

IN, OUT, CELLS = 96, 32, 4
FAN_IN, FAN_OUT = IN * CELLS, OUT * CELLS
KINDS = pytest.mark.parametrize(
    "kind", [nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d]
)


def build(kind):
    return kind(IN, OUT, (2, 2) if kind.__name__.endswith("2d") else (2, 1, 2))


def kernel(kind, scheme):
    layer = build(kind)
    initialise(nn.Sequential(layer), scheme, seed=0)
    return layer.weight.detach()


@KINDS
@pytest.mark.parametrize(
    ("scheme", "variance", "uniform"),
    [
        ("he_fan_out", 2 / FAN_OUT, False),
        ("he_fan_in", 2 / FAN_IN, False),
        ("he_uniform", 2 / FAN_IN, True),
        ("glorot", 2 / (FAN_IN + FAN_OUT), True),
    ],
)
def test_measured_variance(kind, scheme, variance, uniform):
    weights = kernel(kind, scheme)
    assert float(weights.var()) == pytest.approx(variance, rel=0.05)
    assert bool(weights.abs().max() <= (3 * variance) ** 0.5) == uniform


@KINDS
def test_torch_default_is_what_torch_builds(kind):
    built = float(build(kind).weight.detach().var())
    assert float(kernel(kind, "torch_default").var()) == pytest.approx(built, rel=0.05)


@KINDS
def test_the_output_channels_filters_are_orthonormal(kind):
    weights = kernel(kind, "orthogonal")
    filters = (weights.transpose(0, 1) if build(kind).transposed else weights).flatten(1)
    torch.testing.assert_close(filters @ filters.T, torch.eye(OUT), atol=1e-5, rtol=0)


@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_heads_start_at_the_shares_everywhere(spatial_dims):
    choices = {"stem": "patch", "deep_supervision": 1, "spatial_dims": spatial_dims}
    network, shares = UNet(1, 3, depth=2, channels=4, **choices), torch.tensor([0.7, 0.2, 0.1])
    start_heads_at(network, shares)
    for logits in network.outputs(torch.randn(2, 1, *[12] * spatial_dims)):
        found = logits.softmax(1).movedim(1, -1)
        torch.testing.assert_close(found, shares.expand_as(found))


def test_variants_of_one_seed_start_alike_in_the_layers_that_they_share():
    plain, other, reseeded = (
        UNet(depth=3, channels=4, **choices).state_dict()
        for choices in ({}, {"skip": "projection"}, {"seed": 1})
    )
    assert all(torch.equal(weights, other[name]) for name, weights in plain.items())
    assert not torch.equal(plain["head.conv.weight"], reseeded["head.conv.weight"])
