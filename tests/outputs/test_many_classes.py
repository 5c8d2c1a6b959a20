"""The shortcuts for many classes, against resizing every class."""

import pytest
import torch
import torch.nn.functional as F

from segexp.data.many_classes import class_softmax, resized_argmax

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


def test_a_class_that_wins_only_between_two_pixels():
    scores = torch.tensor([[0.6, 0.0], [0.4, 0.4], [0.0, 0.6]])[None, :, None]
    assert resized_argmax(scores, (1, 3)).tolist() == [[[0, 1, 2]]]
