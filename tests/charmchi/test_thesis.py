"""The three networks and the protocol, against the thesis's own tables."""

import pytest
import torch
from torch import nn

from segexp import UNet
from segexp.cli.compose import configure
from segexp.models.anatomy import trace_layers
from segexp.models.build import count_parameters

# Layer, side of its output, channels, parameters. The thesis calls U1 TransposeConv2D_1.
TABLE_4_1 = """
    L1 192 32 320        L2 192 32 9248       L3 96 64 18496       L4 96 64 36928
    L5 48 128 73856      L6 48 128 147584     L7 24 256 295168     L8 24 256 590080
    L9 12 512 1180160    L10 12 512 2359808   L11 6 1024 4719616   L12 6 1024 9438208
    U1 12 512 2097664    L13 12 512 4719104   L14 12 512 2359808
    U2 24 256 524544     L15 24 256 1179904   L16 24 256 590080
    U3 48 128 131200     L17 48 128 295040    L18 48 128 147584
    U4 96 64 32832       L19 96 64 73792      L20 96 64 36928
    U5 192 32 8224       L21 192 32 18464     L22 192 32 9248      L23 192 1 33
"""


def protocol(*overrides):
    return configure("experiment=charmchi2018", *overrides)


def shapes_only(spec):
    with torch.device("meta"):
        return UNet(1, 2, spec)


@pytest.mark.parametrize(
    ("model", "trainable", "frozen", "epochs"),
    [
        ("charmchi_original", 31_093_921, 0, 100),
        ("charmchi_shallow", 465_953, 0, 100),
        ("charmchi_uniform", 31_028_929, 64_992, 200),
    ],
)
def test_table_4_2(model, trainable, frozen, epochs):
    in_protocol, in_default_recipe = protocol(f"model={model}"), configure(f"model={model}")
    for spec in (in_protocol, in_default_recipe):
        assert count_parameters(shapes_only(spec)) == {"trainable": trainable, "frozen": frozen}
    assert in_protocol.trainer.max_epochs == epochs
    assert in_default_recipe.trainer.max_epochs is None


def test_table_4_1_layer_by_layer():
    network, outputs = shapes_only(protocol()), {}
    for module in network.modules():
        module.register_forward_hook(lambda module, _, output: outputs.update({module: output}))
    layers = trace_layers(network, torch.empty(1, 1, 192, 192, device="meta"))
    built = []
    for layer in layers:
        _, channels, rows, columns = outputs[layer.module].shape
        assert rows == columns == 192 >> (layer.level - 1)
        built += [layer.label, rows, channels, count_parameters(layer.module)["trainable"]]
    assert list(map(str, built)) == TABLE_4_1.split()
    pooled = [out.shape[1:3] for module, out in outputs.items() if isinstance(module, nn.MaxPool2d)]
    assert pooled == [(32, 96), (64, 48), (128, 24), (256, 12), (512, 6)]


def test_the_uniform_network_has_a_ninth_in_every_fixed_cell():
    network = UNet(1, 2, protocol("model=charmchi_uniform", "model.depth=3"))
    fixed = [p for p in network.parameters() if p.ndim == 4 and not p.requires_grad]
    assert [tuple(weight.shape[:2]) for weight in fixed] == [(32, 1), (32, 32), (64, 32), (64, 64)]
    assert all((weight == 1 / 9).all() for weight in fixed)


def test_the_protocol_inherits_nothing_from_the_default_recipe():
    """If this fails after a change to the recipe, undo that value in charmchi2018.yaml."""
    assert protocol().model_dump(
        mode="json", exclude_defaults=True, exclude={"variant", "axes"}
    ) == {
        "model": {"depth": 6, "norm": "none", "output": "sigmoid"},
        "init": {"name": "glorot"},
        "loss": {"name": "dice"},
        "optim": {"name": "adam", "lr": 1e-4},
        "trainer": {"max_epochs": 100},
        "data": {
            "name": "acdc",
            "classes": ["lv"],
            "spacing_mm": "native",
            "crop": [192, 192],
            "patch_size": "whole",
            "rare_share": 0,
            "class_share": 0,
            "normalization": "zscore",
            "batch_size": 16,
        },
        "scoring": {
            "largest_component": False,
            "protocols": ["pooled", "slicewise", "largest", "largest_slicewise"],
        },
    }
