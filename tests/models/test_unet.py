"""One contract over every entry of every table, and what each axis is meant to do."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from segexp import UNet, UserError
from segexp.files import bundled
from segexp.models.init import SCHEMES
from segexp.models.laterals import LATERALS
from segexp.models.layers import ACTIVATIONS, NORMS
from segexp.models.sampling import DOWNSAMPLINGS, UPSAMPLINGS
from segexp.models.skips import SKIPS
from segexp.models.stems import STEMS

TABLES = {
    "downsampling": DOWNSAMPLINGS,
    "upsampling": UPSAMPLINGS,
    "skip": SKIPS,
    "lateral": LATERALS,
    "stem": STEMS,
    "init": SCHEMES,
}
ENTRIES = [(group, name) for group, table in TABLES.items() for name in table]


SIZES = {2: (37, 53), 3: (7, 13, 18)}
both_dimensions = pytest.mark.parametrize("spatial_dims", [2, 3])


def assert_trains_every_parameter(network, shape, classes):
    torch.manual_seed(0)
    outputs = network.outputs(torch.randn(shape))
    assert outputs[0].shape == (shape[0], classes, *shape[2:])
    sum((logits * torch.randn_like(logits)).sum() for logits in outputs).backward()
    idle = [name for name, p in network.named_parameters() if p.grad is None or not p.grad.any()]
    assert not idle


@both_dimensions
@pytest.mark.parametrize(("group", "name"), ENTRIES)
def test_each_entry_has_a_config_file_and_trains(group, name, spatial_dims):
    assert (bundled("conf") / group / f"{name}.yaml").read_text().startswith(f"name: {name}\n")
    network = UNet(2, 3, depth=3, channels=8, spatial_dims=spatial_dims, **{group: name})
    assert_trains_every_parameter(network, (2, 2, *SIZES[spatial_dims]), 3)


@both_dimensions
@pytest.mark.parametrize("group", TABLES)
def test_a_groups_entries_all_differ(group, spatial_dims):
    images = torch.randn(1, 1, *[16] * spatial_dims, generator=torch.Generator().manual_seed(0))
    shape = {"depth": 3, "channels": 8, "spatial_dims": spatial_dims}
    outputs = [UNet(**shape, **{group: name})(images) for name in TABLES[group]]
    assert len({round(float(output.detach().std()), 6) for output in outputs}) == len(outputs)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    choices=st.fixed_dictionaries(
        {
            **{group: st.sampled_from(list(table)) for group, table in TABLES.items()},
            "depth": st.integers(2, 4),
            "width": st.integers(1, 2),
            "convs": st.integers(1, 3),
            "channels": st.sampled_from([8, 12]),
            "max_channels": st.sampled_from([None, 20]),
            "decoder": st.sampled_from(["mirrored", "slim"]),
            "norm": st.sampled_from(list(NORMS)),
            "activation": st.sampled_from(list(ACTIVATIONS)),
            "output": st.sampled_from(["softmax", "sigmoid"]),
            "deep_supervision": st.integers(0, 2),
        }
    ),
    on_skips=st.sampled_from([{}, {"decoder": "both"}, {"layer_scale": 0.1}]),
    size=st.tuples(st.integers(17, 45), st.integers(17, 45)),
    slices=st.none() | st.tuples(st.integers(2, 13), st.sampled_from([0.4, 1.0, 2.5, 7.0])),
)
def test_every_valid_combination_trains_every_parameter_on_any_size(
    choices, on_skips, size, slices
):
    assume(not on_skips or "none" not in (choices["skip"], choices["lateral"]))
    if slices:
        size = (slices[0], *size)
        choices |= {"spatial_dims": 3, "anisotropy": slices[1], "patch_size": size}
    network = UNet(1, 3, **choices | {"skip": {"name": choices["skip"], **on_skips}})
    assert_trains_every_parameter(network, (2, 1, *size), 3)


@pytest.mark.parametrize("depth", range(1, 7))
def test_an_odd_image_works_at_every_depth(depth):
    assert UNet(depth=depth, channels=2).eval()(torch.zeros(1, 1, 37, 53)).shape == (1, 2, 37, 53)


def convolutions(module):
    layers = [m for m in module.modules() if isinstance(m, nn.Conv2d)]
    return [(m.in_channels, m.out_channels, m.kernel_size[0]) for m in layers]


@pytest.mark.parametrize(("decoder", "widths"), [("mirrored", [32, 16, 8]), ("slim", [8, 8, 8])])
def test_the_decoders_channels_leave_the_encoder_as_it_is(decoder, widths):
    network = UNet(depth=4, channels=8, decoder=decoder)
    assert [convolutions(level.blocks)[-1][1] for level in network.decoder] == widths
    plain = UNet(depth=4, channels=8)
    torch.testing.assert_close(network.encoder.state_dict(), plain.encoder.state_dict())
    assert network.spec.encoder_choices() == plain.spec.encoder_choices()


@pytest.mark.parametrize(
    ("name", "second_level"),
    [
        ("maxpool", [(8, 16, 3), (16, 16, 3)]),
        ("conv", [(8, 8, 2), (8, 16, 3), (16, 16, 3)]),
        ("conv_channel", [(8, 16, 2), (16, 16, 3), (16, 16, 3)]),
    ],
)
def test_where_the_channels_change(name, second_level):
    first, second = UNet(depth=2, channels=8, downsampling=name).encoder.levels
    assert convolutions(first) == [(1, 8, 3), (8, 8, 3)]
    assert convolutions(second) == second_level


@pytest.mark.parametrize(
    ("name", "channels", "expected"),
    [
        ("zero_pad", 5, [1, 2, 3, 0, 0]),
        ("repeat", 6, [1, 2, 3, 1, 2, 3]),
        ("repeat", 5, [1, 2, 3, 1, 2]),
        ("zero_pad", 2, [1, 2]),
        ("repeat", 2, [1, 2]),
    ],
)
def test_identity_skips(name, channels, expected):
    x = torch.tensor([1.0, 2, 3]).view(1, 3, 1, 1)
    assert SKIPS[name](3, channels)(x).flatten().tolist() == expected


def test_stochastic_depth_drops_the_branch_for_whole_samples_in_training_only():
    skip = {"name": "zero_pad", "stochastic_depth": 0.5}
    block = UNet(4, depth=1, channels=4, skip=skip).encoder.levels[0].blocks[0]
    torch.manual_seed(0)
    x = torch.rand(400, 4, 4, 4)
    assert (block(x, x) == x).flatten(1).all(1).float().mean() == pytest.approx(0.5, abs=0.08)
    assert not (block.eval()(x, x) == x).flatten(1).all(1).any()


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"width": 64}, "model.channels=64"),
        ({"depth": 4, "channels": (8, 16)}, "lists 2 levels"),
        ({"depth": 1, "downsampling": "conv"}, "no effect"),
        ({"skip": {"name": "none", "layer_scale": 0.1}}, "no effect"),
        ({"flat_levels": 1}, "no effect in 2D"),
        ({"spatial_dims": 3, "patch_size": (32, 32)}, "that many sides"),
        ({"spatial_dims": 3, "encoder": "resnet18"}, "a 2D encoder"),
        ({"skip": "repaet"}, "Did you mean 'repeat'"),
        ({"skip": "os:system"}, "must be a subclass"),
    ],
)
def test_mistakes_are_named(choices, message):
    with pytest.raises(UserError, match=message):
        UNet(**choices)
