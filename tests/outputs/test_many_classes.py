"""The shortcuts for many classes, against resizing every class."""

import pytest
import torch
import torch.nn.functional as F
from monai.losses import DiceLoss
from torchmetrics.functional import classification as exact

from segexp.data.many_classes import class_softmax, likeliest_classes, resized_argmax
from segexp.metrics.pixel import PixelMetrics
from segexp.training.losses import BatchDice

SHAPES = [(23, 31), (46, 62), (57, 40), (9, 14), (1, 70)]


def assert_likeliest(labels, scores, shape):
    """Ties may go either way."""
    resized = F.interpolate(scores.double(), shape, mode="bilinear")
    chosen = resized.gather(1, labels[:, None].long())[:, 0]
    torch.testing.assert_close(chosen, resized.amax(1), rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("classes", [3, 117])
def test_probabilities(shape, classes):
    coarse = torch.randn(3, classes, 8, 9, generator=torch.Generator().manual_seed(0))
    coarse[2, 0] = 50  # a slice with no border
    logits = F.interpolate(coarse, (23, 31), mode="bilinear").bfloat16()
    probabilities = class_softmax(logits)
    torch.testing.assert_close(probabilities, logits.float().softmax(1))
    assert_likeliest(resized_argmax(probabilities, shape), probabilities, shape)


@pytest.mark.parametrize("classes", [16, 118, 255])
def test_the_likeliest_class_is_argmaxs_and_a_tie_goes_to_the_first(classes):
    scores = torch.randint(40, (2, 30, 30, classes), generator=torch.Generator().manual_seed(0))
    scores[0, 0, 0] = 0
    scores[0, 0, 1, -1] = 40
    probabilities = (scores / 40).movedim(-1, 1)
    probabilities[0, -1, 0, 2] = probabilities[0, :, 0, 2].max().nextafter(torch.tensor(2.0))
    for layout in (probabilities, probabilities.contiguous()):
        assert likeliest_classes(layout).tolist() == probabilities.argmax(1).tolist()


def test_a_class_that_wins_only_between_two_pixels():
    scores = torch.tensor([[0.6, 0.0], [0.4, 0.4], [0.0, 0.6]])[None, :, None]
    assert resized_argmax(scores, (1, 3)).tolist() == [[[0, 1, 2]]]


@pytest.mark.parametrize("shape", [(3, 2, 5, 7), (2, 40, 3, 4, 5)])
@pytest.mark.parametrize("cross_entropy", [False, True])
def test_the_fused_loss_has_monais_value_and_gradient(shape, cross_entropy):
    generator = torch.Generator().manual_seed(0)
    logits, scores = 3 * torch.randn(2, *shape, generator=generator, dtype=torch.float64)
    logits.requires_grad_()
    targets = scores.softmax(1)
    targets[..., 0] = 0  # as users' padding leaves them
    expected = DiceLoss(include_background=False, softmax=True, batch=True)(logits, targets)
    expected += cross_entropy * F.cross_entropy(logits, targets)
    found = BatchDice(with_cross_entropy=cross_entropy)(logits, targets)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * loss, logits) for loss in (found, expected))
    )


def test_sampled_pixel_scores_are_those_of_every_class_at_every_pixel():
    generator = torch.Generator().manual_seed(0)
    truth = torch.randint(40, (2, 160, 160), generator=generator)
    logits = torch.randn(2, 160, 160, 40, generator=generator) + 2 * F.one_hot(truth)
    probabilities, metrics = class_softmax(logits.movedim(-1, 1)), PixelMetrics(40)
    metrics.update(probabilities, truth)
    found, pairs = metrics.compute(), (probabilities, truth, 40, None)
    assert found.accuracy == pytest.approx((logits.argmax(-1) == truth).float().mean().item())
    assert found.auc == pytest.approx(exact.multiclass_auroc(*pairs)[1:].mean().item(), abs=3e-4)
    precisions = exact.multiclass_average_precision(*pairs)
    assert found.average_precision == pytest.approx(precisions[1:].mean().item(), abs=2e-3)
