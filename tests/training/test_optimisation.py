import pytest
import torch
import torch.nn.functional as F
from monai.losses import DiceCELoss, DiceLoss

from segexp import UNet
from segexp.models.layers import channels_last, convolutions
from segexp.specs.train import LossSpec, OptimSpec
from segexp.training.losses import build_loss, supervise
from segexp.training.muon import Muon, orthogonalising_factors
from segexp.training.optim import build_optimizer, learning_rate

BATCH_DICE = {"softmax": True, "to_onehot_y": True, "batch": True, "include_background": False}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("dice_ce", DiceCELoss(**BATCH_DICE)),
        ("dice", DiceLoss(**BATCH_DICE)),
        ("hidy_dice", DiceLoss(softmax=True, to_onehot_y=True, squared_pred=True)),
        ("ce", lambda logits, labels: F.cross_entropy(logits, labels[:, 0])),
        (
            "focal",
            lambda logits, labels: (lambda p: (-((1 - p) ** 2) * p.log()).mean() / logits.shape[1])(
                logits.softmax(1).gather(1, labels)
            ),
        ),
    ],
)
def test_losses_agree_with_references(name, reference):
    logits, labels = torch.randn(3, 4, 9, 11), torch.randint(4, (3, 1, 9, 11))
    targets = F.one_hot(labels[:, 0], 4).permute(0, 3, 1, 2).float()
    ours = supervise(build_loss(LossSpec(name=name)), [logits], targets)
    torch.testing.assert_close(ours, reference(logits, labels))


def test_half_precision_logits_do_not_overflow_on_a_large_slice():
    targets = torch.zeros(1, 2, 512, 512)
    targets[:, 1] = 1
    assert supervise(build_loss(LossSpec()), [(20 * targets).half()], targets) < 1e-4


@pytest.mark.parametrize(
    "shape", [(16, 8, 3, 3), (48, 8, 1, 1), (16, 8, 3, 3, 3), (16, 8, 1, 3, 3), (48, 8, 1, 1, 1)]
)
@pytest.mark.parametrize("momentum", [0.3, 0.85])
def test_muon_steps_as_torchs_does_on_the_flattened_kernel(shape, momentum):
    kernel = torch.randn(shape)
    kernel = kernel.to(memory_format=channels_last(kernel)).requires_grad_()
    matrix = kernel.detach().flatten(1).clone().requires_grad_()
    start = matrix.detach().clone()
    ours = Muon([{"params": [kernel], "weight_decay": 0.1}], 0.01, momentum)
    theirs = torch.optim.Muon(
        [matrix], 0.01, 0.1, momentum, ns_steps=3, adjust_lr_fn="match_rms_adamw"
    )
    for length in (1, 100, 0.01):  # of which ours takes no notice
        kernel.grad = length * torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1) / kernel.grad.norm()
        ours.step()
        theirs.step()
    # torch iterates in bf16.
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * (matrix - start).norm()


@pytest.mark.parametrize(
    ("name", "given", "used"), [("muon", None, 0.85), ("muon", 0.95, 0.95), ("sgd", None, 0.9)]
)
def test_the_momentum_that_is_given_reaches_the_kernels(name, given, used):
    optimiser = build_optimizer(OptimSpec(name=name, momentum=given), torch.nn.Conv2d(4, 4, 3))
    assert optimiser.param_groups[0]["momentum"] == used


@pytest.mark.parametrize("rank", [0, 1, 3, 64])
@pytest.mark.parametrize("scale", [1e-7, 1, 1e4])
def test_muons_updates_are_bounded_however_degenerate_the_gradient(rank, scale):
    gradient = scale * torch.randn(64, rank) @ torch.randn(rank, 576)
    update = orthogonalising_factors((gradient @ gradient.T)[None])[0] @ gradient
    values = torch.linalg.svdvals(update)
    assert values.max() < 1.25
    assert (values > 0.2).sum() >= min(rank, 3)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "muon"])
def test_each_parameter_has_one_optimiser(name):
    network = UNet(depth=2, channels=4)
    optimizer = build_optimizer(OptimSpec(name=name), network, network.input_layers())
    held = [id(p) for group in optimizer.param_groups for p in group["params"]]
    assert sorted(held) == sorted(map(id, network.parameters()))
    assert isinstance(optimizer, Muon) == (name == "muon")


@pytest.mark.parametrize("spatial_dims", [2, 3])
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_kernels_decay_and_nothing_else(name, spatial_dims):
    network = UNet(depth=2, channels=4, spatial_dims=spatial_dims)
    groups = build_optimizer(OptimSpec(name=name, weight_decay=0.1), network).param_groups
    decaying = {weight for group in groups if group["weight_decay"] for weight in group["params"]}
    assert decaying == {conv.weight for conv in convolutions(network)}


@pytest.mark.parametrize(("name", "scale"), [("muon", 4), ("adamw", 1), ("sgd", 1)])
def test_heads_gains_and_biases_learn_faster_only_beside_muon(name, scale):
    network = UNet(depth=2, channels=4)
    outer = network.input_layers(), network.logit_layers()
    groups = build_optimizer(OptimSpec(name=name, lr=1), network, *outer).param_groups
    rates = {weight: group["lr"] for group in groups for weight in group["params"]}
    for key, weight in network.named_parameters():
        assert rates[weight] == (scale if weight.ndim == 1 or key.startswith("head.") else 1)
    assert groups[0]["lr"] == 1  # the one that the history shows


def test_a_kernel_without_any_gradient_only_decays():
    kernel = torch.ones(4, 4, 3, 3, requires_grad=True)
    kernel.grad = torch.zeros_like(kernel)  # as behind a head that starts at zero
    Muon([{"params": [kernel], "weight_decay": 0.5}], 0.1, 0.85).step()
    torch.testing.assert_close(kernel, torch.full_like(kernel, 0.95))


def test_muon_leaves_the_other_parameters_to_adamw():
    ours, theirs = (torch.ones(5, requires_grad=True) for _ in range(2))
    muon = Muon([{"params": [ours], "orthogonal": False, "weight_decay": 0.1}], 0.01, 0.85)
    adamw = torch.optim.AdamW([theirs], 0.01, (0.9, 0.99), weight_decay=0.1)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(5)
        muon.step()
        adamw.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ("constant", lambda optimiser: torch.optim.lr_scheduler.ConstantLR(optimiser, 1)),
        ("linear", lambda optimiser: torch.optim.lr_scheduler.PolynomialLR(optimiser, 20)),
        ("poly", lambda optimiser: torch.optim.lr_scheduler.PolynomialLR(optimiser, 20, 0.9)),
        ("cosine", lambda optimiser: torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 20)),
    ],
)
def test_schedules_agree_with_torchs(schedule, reference):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler, spec = reference(optimiser), OptimSpec(lr=0.1, schedule=schedule)
    for step in range(20):
        assert learning_rate(spec, step, 20) == pytest.approx(scheduler.get_last_lr()[0])
        optimiser.step()
        scheduler.step()


def test_the_rate_rises_holds_and_falls():
    spec = OptimSpec(lr=1, schedule="linear", warmup=0.4, hold=0.6)
    rates = [learning_rate(spec, step, 10) for step in range(10)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 1, 0.75, 0.5, 0.25])
