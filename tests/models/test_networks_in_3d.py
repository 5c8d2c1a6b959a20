"""Users' parts, and MONAI's and users' networks, built from a 3D plan."""

from pathlib import Path

import pytest
import torch
from torch import nn

from segexp import SegmentationModule, UNet, UserError
from segexp.cli.compose import configure
from segexp.inference.folding import folded
from segexp.models.anatomy import trace_layers
from segexp.models.build import build_network, training_cost
from segexp.models.layers import convolutions
from segexp.specs.data import Intensity, Plan

PLAN = Plan(
    dataset="thick",
    classes={1: "a", 2: "b"},
    intensity=(Intensity(method="zscore"),),
    slice_axis="axial",
    spacing_mm=1,
    anisotropy=3,
    patch_size=(6, 24, 40),
)
SMALL = ("model.channels=8", "model.depth=3")
MONAI_BLOCK = (
    "block=monai.networks.blocks:UnetResBlock",
    "block.options.norm_name=batch",
)


@pytest.fixture(autouse=True)
def _ideas(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "lightning")


def network_of(*choices, plan=PLAN):
    return build_network(configure("data.spatial_dims=3", *choices), plan, seed=0)


@pytest.mark.parametrize(
    "choices",
    [
        ("model=unet3d", *SMALL, "loss=monai.losses:TverskyLoss"),
        ("model=dynunet", *SMALL, "loss=focal"),
        ("model=segresnet", "model.channels=8", "loss=hidy_dice"),
        ("model=monai.networks.nets:UNet", "model.options={channels:[4,8,8],strides:[2,2]}"),
        (*SMALL, *MONAI_BLOCK, "loss=ce"),
        (*SMALL, "block=ideas:AnyLevel", "downsampling=ideas:EveryOther"),
        (*SMALL, "block=ideas:BigKernel"),
    ],
)
def test_a_step_moves_every_kernel(choices):
    network = network_of(*choices)
    module = SegmentationModule(network, configure(*choices).loss)
    module.follow(PLAN)
    before = [conv.weight.clone() for conv in convolutions(network)]
    batch = torch.randn(2, 1, *PLAN.patch_size), torch.randint(3, (2, *PLAN.patch_size))
    module.batch_loss(batch).backward()
    module.build_optimizer().step()
    assert not any(
        map(torch.equal, before, (conv.weight for conv in convolutions(network)), strict=True)
    )
    assert network.needs_sliding_window()
    torch.testing.assert_close(
        folded(network)(batch[0]), network.eval()(batch[0]), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    "choices", [("model=dynunet", *SMALL), ("stem=none", *SMALL, *MONAI_BLOCK)]
)
def test_monais_layers_get_each_levels_kernel(choices):
    kernels = [conv.kernel_size for conv in convolutions(network_of(*choices))]
    assert [kernel for kernel in kernels if kernel[1] == 3][:3] == [(1, 3, 3), (1, 3, 3), (3, 3, 3)]


def test_a_parts_own_defaults_stand():
    big = network_of(*SMALL, "block=ideas:BigKernel").decoder[0].blocks
    assert convolutions(big)[0].kernel_size == (5, 5, 5)
    flat = UNet(depth=2, channels=4, downsampling="ideas:OwnLevel")
    assert flat(torch.zeros(1, 1, 8, 8)).shape == (1, 2, 8, 8)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("block=ideas:Excited", "ideas:Excited has a Conv2d, so it cannot work in 3D"),
        ("downsampling=ideas:OwnLevel", "has a MaxPool2d"),
        ("upsampling=ideas:AllAxes", "Give it an argument `stride`"),
        ("model=ideas:Plain", "ideas:Plain has a Conv2d"),
        ("model=resnet50_unet", "a 2D encoder"),
    ],
)
def test_what_cannot_work_says_why(choice, message):
    with pytest.raises(UserError, match=message):
        network_of(choice)


def test_a_unet_built_for_other_voxels_is_refused():
    with pytest.raises(UserError, match=r"anisotropy=3.0, patch_size=\(6, 24, 40\)"):
        UNet(1, 3, depth=2, channels=4, spatial_dims=3).fit_to(PLAN)


def test_the_cost_is_that_of_the_convolutions():
    network, products = network_of("model=unet3d", *SMALL, plan=PLAN), []
    for conv in convolutions(network):
        conv.register_forward_hook(
            lambda conv, _, output: products.append(output[0, 0].numel() * conv.weight.numel())
        )
    network.outputs(torch.zeros(2, 1, *PLAN.patch_size))
    # Forward, and two gradients; the image needs none.
    expected = 2 * (3 * sum(products) - products[0])
    assert training_cost(network, PLAN).flops == expected


def test_levels_are_told_apart_where_nothing_is_left_to_pool():
    network = UNet(depth=3, channels=2, convs=1, spatial_dims=3, patch_size=(4, 8, 8))
    layers = trace_layers(network, torch.zeros(1, 1, 4, 8, 8))
    assert [one.level for one in layers if one.is_spatial] == [1, 2, 3, 2, 1]
    assert sum(isinstance(one.module, nn.ConvTranspose3d) for one in layers) == 2
