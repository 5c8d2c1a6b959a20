import pytest
import timm
import torch
from monai.networks import nets

from segexp import UNet, UserError
from segexp.cli.compose import configure
from segexp.models.build import build_network, synchronise_batch_norms
from segexp.models.laterals import AttentionGate, Concat, NoLateral
from segexp.models.pretraining.transfer import transfer
from segexp.runs.transfer.weights import load_pretrained
from segexp.specs.data import Intensity, Plan

PLAN = Plan(
    dataset="synapse",
    classes={1: "liver"},
    intensity=(Intensity(method="window", window_hu=(-125, 275)),),
    slice_axis="axial",
    spacing_mm=None,
    patch_size=(64, 64),
    repeat_channels=3,
)


@pytest.mark.parametrize(
    ("model", "lateral"), [("resnet50_unet", Concat), ("resnet50_attention_unet", AttentionGate)]
)
def test_the_last_decoder_level_of_a_resnet_gets_no_lateral_signal(model, lateral):
    with torch.device("meta"):
        network = build_network(configure(f"model={model}"), PLAN, 0)
    assert network.encoder.channels == (64, 256, 512, 1024, 2048)
    assert [type(level.lateral) for level in network.decoder] == [*[lateral] * 4, NoLateral]


@torch.no_grad()
def test_the_resnet50_encoder_gives_timms_own_features():
    try:
        theirs = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"The hub cannot be reached: {error}")
    spec = configure(
        "model=resnet50_unet", "model.channels=2", "init=pretrained", "init.weights=hub"
    )
    network = build_network(spec, PLAN, 0).eval()
    transfer(load_pretrained(spec), network, spec, PLAN)
    pictures = torch.rand(2, 1, 64, 96).repeat(1, 3, 1, 1)
    mean, std = (torch.tensor(theirs.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = theirs.forward_intermediates((pictures - mean) / std, intermediates_only=True)
    assert all(map(torch.equal, network.encoder((pictures - mean) / std), expected, strict=True))
    torch.testing.assert_close(
        network.encoder(network.rescale(pictures)), expected, atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    "encoder",
    [
        "timm/test_resnet.r160_in1k",
        "test_efficientnet",
        "test_convnext",  # starts at a quarter of the size
        "test_mambaout",  # gives its channels last
        "test_vit",  # takes one size, and has one stride
    ],
)
def test_any_kind_of_timm_encoder_fits_any_image(encoder):
    network = UNet(2, 3, encoder=encoder, channels=4)
    logits = network(torch.randn(2, 2, 37, 53))
    logits.square().sum().backward()
    assert logits.shape == (2, 3, 37, 53)
    assert [name for name, p in network.named_parameters() if p.grad is None] == []


@torch.no_grad()
@pytest.mark.parametrize(
    "choices",
    ["model=resnet50_unet model.encoder=test_efficientnet", "model=hidy_unet model.channels=4"],
)
def test_synchronised_batch_norms_compute_the_same(choices):
    spec, images = configure(*choices.split()), torch.randn(1, 3, 64, 64)
    network = build_network(spec, PLAN, 0).eval()
    before, names = network(images), list(network.state_dict())
    synchronise_batch_norms(network)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules())
    assert torch.equal(network(images), before) and list(network.state_dict()) == names


@torch.no_grad()
@pytest.mark.parametrize(
    ("choices", "last", "theirs"),
    [
        (
            "model=dynunet model.channels=4 model.depth=3",
            "output_block",
            lambda: nets.DynUNet(2, 3, 2, [3, 3, 3], [1, 2, 2], [2, 2], filters=[4, 8, 16]),
        ),
        ("model=segresnet model.channels=8", "conv_final", lambda: nets.SegResNet(2, 8, 3, 2)),
        (
            "model=swin_unetr model.channels=12",
            "out",
            lambda: nets.SwinUNETR(3, 2, feature_size=12, spatial_dims=2),
        ),
    ],
)
def test_reference_models_compute_what_monais_do(choices, last, theirs):
    ours, theirs = build_network(configure(*choices.split()), PLAN, 0).eval(), theirs().eval()
    weights = ours.state_dict().items()
    theirs.load_state_dict(
        {k.removeprefix("body.") if "body." in k else last + k[4:]: v for k, v in weights}
    )
    images = torch.randn(1, 3, 64, 64)
    assert torch.equal(ours(images), theirs(images))
    assert ours(images[..., :37, :53]).shape == (1, 2, 37, 53)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ("model=dynunet downsampling=conv", "'downsampling' has no effect"),
        ("model=dynunet model.depth=2", "at least 3"),
        ("model=swin_unetr model.channels=32", "multiple of 12"),
        ("model=segresnet init=pretrained init.weights=x", "fits U-Net encoders"),
        ("model=resnet50_unet stem=conv", "brings its own encoder"),
        ("model=hidy_unet model.encoder=resnet18", "start from model=resnet50_unet"),
        ("model=resnet50_unet model.encoder=resnet51", "Did you mean"),
        ("model=resnet50_unet model.encoder=resnet18.nonsense", "Cannot build"),
        ("init=pretrained init.weights=hub", "needs a timm encoder"),
        ("init=pretrained", "needs init.weights"),
    ],
)
def test_choices_that_cannot_work_are_refused(choices, message):
    with pytest.raises(UserError, match=message):
        build_network(configure(*choices.split()), PLAN, 0)
