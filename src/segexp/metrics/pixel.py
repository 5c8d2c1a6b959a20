"""Accuracy, AUC, average precision and the confusion matrix over a stream of slices."""

import numpy as np
import torch
from torch import Tensor

from segexp.data.labels import IGNORED
from segexp.data.many_classes import MANY_CLASSES, likeliest_classes
from segexp.records.formats import PixelScores

_BINS = 1 << 15
_VALUES_AT_ONCE = 1 << 20


class PixelMetrics:
    """Counts in constant memory, on the device of the probabilities.

    With many classes, those that are neither a pixel's true nor its predicted one are counted at
    a regular sample of the pixels, so that the cost does not grow with the classes.
    """

    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes
        self.confusion = torch.zeros(n_classes, n_classes, dtype=torch.int64)
        # [all pixels, the class's own][class][bin of its probability]
        self.histograms = torch.zeros(2, n_classes, _BINS, dtype=torch.int64)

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
        self.confusion, self.histograms = self.confusion.to(device), self.histograms.to(device)
        step = max(1, _VALUES_AT_ONCE // probabilities[0].numel())
        for chunk, labels in zip(probabilities.split(step), truth.split(step), strict=True):
            chunk, labels = chunk.float().flatten(2), labels.to(device, torch.int64).flatten(1)
            if labels.max() == IGNORED:
                known = labels != IGNORED
                chunk, labels = chunk.movedim(1, -1)[known].T[None], labels[known][None]
            self._add(chunk, labels[:, None], likeliest_classes(chunk)[:, None].long())

    def _add(self, probabilities: Tensor, true: Tensor, predicted: Tensor) -> None:
        """All three are (slices, classes or 1, pixels)."""
        _count(self.confusion, predicted.add(true, alpha=self.n_classes))
        own = _cells(probabilities.gather(1, true), true)
        _count(self.histograms[1], own)
        # Odd, because upsampling can leave a pattern that repeats every other pixel.
        every = self.n_classes // MANY_CLASSES * 2 + 1
        classes = torch.arange(self.n_classes, dtype=torch.int32, device=true.device)[:, None]
        _count(self.histograms[0], _cells(probabilities[..., ::every], classes), every)
        if every > 1:
            # A pixel's true and predicted classes shape the curves, so they replace their sample.
            mistaken = _cells(probabilities.gather(1, predicted), predicted)
            for cells in (own, mistaken * (predicted != true)):  # cell 0 is the background's
                _count(self.histograms[0], cells)
                _count(self.histograms[0], cells[..., ::every], -every)

    def compute(self) -> PixelScores:
        """AUC and average precision are one against the rest, averaged over the classes present."""
        ranked = zip(*self.histograms[:, 1:].flip(-1).double().cpu().numpy(), strict=True)
        present = [(pixels - own, own) for pixels, own in ranked if own.any()]
        aucs = [_auc(others, own) for others, own in present if others.any()]
        precisions = [_average_precision(others, own) for others, own in present]
        return PixelScores(
            accuracy=int(self.confusion.trace()) / max(1, int(self.confusion.sum())),
            auc=float(np.mean(aucs)) if aucs else None,
            average_precision=float(np.mean(precisions)) if precisions else None,
            confusion=self.confusion.tolist(),
        )


def _cells(probabilities: Tensor, classes: Tensor) -> Tensor:
    """Places in a histogram. Bins are about 0.005 wide in logit: as fine near 1 as near 0.

    A float's leading bits are a monotonic, nearly logarithmic code of its size.
    """
    odds = 1 - probabilities
    torch.div(probabilities, odds, out=odds)
    bins = odds.view(torch.int32).bitwise_right_shift_(16).bitwise_and_(_BINS - 1)
    return bins.add_(classes, alpha=_BINS)


def _count(table: Tensor, cells: Tensor, times: int = 1) -> None:
    cells = (cells.mT if cells.stride(1) == 1 else cells).flatten()  # in memory's order
    if len(cells) < table.numel():
        table.view(-1).index_add_(0, cells, table.new_full([1], times).expand_as(cells))
    else:  # faster, but it makes a table of its own
        table.view(-1).add_(torch.bincount(cells, minlength=table.numel()), alpha=times)


def _auc(others: np.ndarray, own: np.ndarray) -> float:
    """Both histograms run from the highest probability down. Ties count half."""
    return (others * (own.cumsum() - own / 2)).sum() / (own.sum() * others.sum())


def _average_precision(others: np.ndarray, own: np.ndarray) -> float:
    """Precision is read in the middle of each bin; at its end it would always come out low."""
    pixels = own + others
    precision = (own.cumsum() - own / 2) / np.maximum(pixels.cumsum() - pixels / 2, 0.5)
    return (own * precision).sum() / own.sum()
