import pytest
import torch
from torchmetrics.functional import classification as exact

from segexp.metrics.pixel import PixelMetrics


def predictions(n_classes, sharpness, shape=(6, 70, 50)):
    generator = torch.Generator().manual_seed(0)
    truth = torch.randint(n_classes, shape, generator=generator)
    truth[torch.rand(shape, generator=generator) < 0.7] = 0
    logits = 2 * torch.nn.functional.one_hot(truth, n_classes).movedim(-1, 1)
    return (sharpness * (logits + torch.randn(logits.shape, generator=generator))).softmax(1), truth


def scores_of(probabilities, truth, slices_at_once=100):
    metrics = PixelMetrics(probabilities.shape[1])
    for batch in zip(probabilities.split(slices_at_once), truth.split(slices_at_once), strict=True):
        metrics.update(*batch)
    return metrics.compute()


@pytest.mark.parametrize("n_classes", [2, 4, 14])
@pytest.mark.parametrize("sharpness", [0.1, 1, 8])
def test_matches_torchmetrics_without_binning(n_classes, sharpness):
    probabilities, truth = predictions(n_classes, sharpness)
    scores, arguments = scores_of(probabilities, truth), (probabilities, truth, n_classes)
    assert scores.confusion == exact.multiclass_confusion_matrix(*arguments).tolist()
    assert scores.accuracy == pytest.approx(exact.multiclass_accuracy(*arguments, "micro").item())
    auc = exact.multiclass_auroc(*arguments, average=None)[1:].mean().item()
    precision = exact.multiclass_average_precision(*arguments, average=None)[1:].mean().item()
    assert scores.auc == pytest.approx(auc, abs=1e-4)
    # Nearly flat outputs fall into few bins.
    tolerance = 2e-3 if sharpness < 1 else 1e-3
    assert scores.average_precision == pytest.approx(precision, abs=tolerance)


def test_batches_layout_and_label_type_change_nothing():
    probabilities, truth = predictions(3, 1, shape=(5, 300, 300))
    channels_last = probabilities.contiguous(memory_format=torch.channels_last)
    assert scores_of(channels_last, truth.byte(), 2) == scores_of(probabilities, truth)


def test_ties_in_half_precision_go_to_the_first_class():
    probabilities, truth = predictions(4, 0.02)
    probabilities = probabilities.bfloat16()
    expected = exact.multiclass_confusion_matrix(probabilities.argmax(1), truth, 4)
    assert scores_of(probabilities, truth).confusion == expected.tolist()


def test_absent_classes_are_left_out():
    truth = torch.tensor([[[0, 0, 0, 2]]])
    certain = torch.nn.functional.one_hot(truth, 4).movedim(-1, 1).float()
    perfect, blank = scores_of(certain, truth), scores_of(certain, truth * 0)
    assert (perfect.accuracy, perfect.auc, perfect.average_precision) == (1, 1, 1)
    assert (blank.accuracy, blank.auc, blank.average_precision) == (0.75, None, None)


@pytest.mark.parametrize("value", [0.5, float("nan")])
def test_a_constant_output_scores_as_chance(value):
    scores = scores_of(torch.full((1, 2, 1, 4), value), torch.tensor([[[0, 0, 0, 1]]]))
    assert (scores.auc, scores.average_precision) == (0.5, 0.25)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        PixelMetrics(2).update(torch.rand(1, 2, 3, 4), torch.zeros(1, 4, 3, dtype=torch.long))
