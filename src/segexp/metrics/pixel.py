"""Accuracy, AUC, average precision and the confusion matrix over a stream of slices."""

import numpy as np
import torch
from torch import Tensor

from segexp.data.labels import IGNORED
from segexp.records.formats import PixelScores

_BINS = 1 << 15
_PIXELS_AT_ONCE = 1 << 18


class PixelMetrics:
    """Counts in constant memory. They stay on the CPU, and those of several ranks add up."""

    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes
        self.confusion = torch.zeros(n_classes, n_classes, dtype=torch.int64)
        # [foreground class][other pixels, its own pixels][bin of its probability]
        self.histograms = torch.zeros(n_classes - 1, 2, _BINS, dtype=torch.int64)

    @torch.no_grad()
    def update(self, probabilities: Tensor, truth: Tensor) -> None:
        """Add (slices, classes, H, W) probabilities and their (slices, H, W) class indices."""
        slices, height, width = truth.shape
        if probabilities.shape != (slices, self.n_classes, height, width):
            raise ValueError(
                f"Probabilities {tuple(probabilities.shape)} do not fit {self.n_classes} classes "
                f"and labels {tuple(truth.shape)}."
            )
        device = probabilities.device
        confusion = torch.zeros_like(self.confusion, device=device)
        histograms = torch.zeros_like(self.histograms, device=device)
        step = max(1, _PIXELS_AT_ONCE // (height * width))
        for chunk, labels in zip(probabilities.split(step), truth.split(step), strict=True):
            planes = chunk.transpose(0, 1).float().flatten(1).contiguous()
            labels = labels.to(device, torch.int32).flatten()
            if labels.max() == IGNORED:
                planes, labels = planes[:, labels != IGNORED], labels[labels != IGNORED]
            confusion += _counts(_argmax(planes).add_(labels, alpha=self.n_classes), confusion)
            for index, histogram in enumerate(histograms, start=1):
                bins = _odds_bins(planes[index]).add_(labels == index, alpha=_BINS)
                histogram += _counts(bins, histogram)
        self.confusion += confusion.cpu()
        self.histograms += histograms.cpu()

    def compute(self) -> PixelScores:
        """AUC and average precision are one against the rest, averaged over the classes present."""
        ranked = self.histograms.flip(-1).double().numpy()
        present = [(others, own) for others, own in ranked if own.any()]
        aucs = [_auc(others, own) for others, own in present if others.any()]
        precisions = [_average_precision(others, own) for others, own in present]
        return PixelScores(
            accuracy=int(self.confusion.trace()) / max(1, int(self.confusion.sum())),
            auc=float(np.mean(aucs)) if aucs else None,
            average_precision=float(np.mean(precisions)) if precisions else None,
            confusion=self.confusion.tolist(),
        )


def _argmax(planes: Tensor) -> Tensor:
    """`planes.argmax(0)`, which is many times slower on a CPU."""
    best = planes.amax(0)
    searching = planes[0] < best
    index = searching.int()
    for plane in planes[1:-1]:
        searching &= plane < best
        index += searching
    return index


def _odds_bins(probabilities: Tensor) -> Tensor:
    """Bins about 0.005 wide in logit, and so as fine near 1 as near 0.

    A float's leading bits are a monotonic, nearly logarithmic code of its size.
    """
    odds = probabilities / (1 - probabilities)
    return odds.view(torch.int32).bitwise_right_shift_(16).bitwise_and_(_BINS - 1)


def _counts(cells: Tensor, table: Tensor) -> Tensor:
    return torch.bincount(cells, minlength=table.numel()).view_as(table)


def _auc(others: np.ndarray, own: np.ndarray) -> float:
    """Both histograms run from the highest probability down. Ties count half."""
    return (others * (own.cumsum() - own / 2)).sum() / (own.sum() * others.sum())


def _average_precision(others: np.ndarray, own: np.ndarray) -> float:
    """Precision is read in the middle of each bin; at its end it would always come out low."""
    pixels = own + others
    precision = (own.cumsum() - own / 2) / np.maximum(pixels.cumsum() - pixels / 2, 0.5)
    return (own * precision).sum() / own.sum()
