"""Anyone's loss, given its targets in the form that it expects."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segexp.errors import UserError
from segexp.plugins import construct, explaining_failures, find_class_or_function, parameters_of
from segexp.seeds import forked_generators
from segexp.specs.train import LossSpec

# Class probabilities; class indices as torch takes them; and as MONAI does. Tried in this order.
_FORMS = ("probabilities", "indices", "indices with a channel")
_PROBE_SIDE = 32
_PERFECT = (0, -1)  # what a loss of probabilities gives when they equal the targets


class ForeignLoss(nn.Module):
    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor], name: str = "The loss") -> None:
        super().__init__()
        self.loss, self.name = loss, name
        self.form: str | None = None

    @staticmethod
    def named(spec: LossSpec) -> ForeignLoss:
        kind, options = find_class_or_function(spec.name, Callable), dict(spec.options)
        if not isinstance(kind, type):
            return ForeignLoss(partial(kind, **options), spec.name)
        # MONAI's losses take probabilities unless told otherwise, and would be given logits.
        if not options.keys() & {"sigmoid", "other_act"}:
            switches = parameters_of(kind).keys() & {"softmax", "use_softmax"}
            options = dict.fromkeys(switches, True) | options
        return ForeignLoss(construct(spec.name, kind, **options), spec.name)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        form = self.find_form(logits.shape[1], logits.ndim - 2)
        return self.loss(logits, _in_form(targets, form)).mean()

    def find_form(self, classes: int, axes: int) -> str:
        self.form = self.form or self._expected_form(classes, axes)
        return self.form

    def _expected_form(self, classes: int, axes: int) -> str:
        """The first in which the loss runs, and prefers a right prediction to a wrong one."""
        failures = []
        with forked_generators(0), torch.no_grad():
            labels = torch.randint(classes, (2, *[_PROBE_SIDE] * axes))
            targets = F.one_hot(labels, classes).movedim(-1, 1).float()
            right = 8 * targets - 4
            for form in _FORMS:
                loss = copy.deepcopy(self).cpu().loss
                try:
                    with explaining_failures(f"{self.name} fails on logits and {form}"):
                        low, high, of_probabilities = (
                            float(loss(logits, _in_form(targets, form)).mean())
                            for logits in (right, right.roll(1, dims=1), targets)
                        )
                except UserError as error:
                    failures.append(str(error))
                    continue
                if any(abs(of_probabilities - best) < 1e-3 for best in _PERFECT):
                    raise UserError(
                        f"{self.name} expects probabilities, and is given logits. Take their "
                        "softmax(1) in it, or for one of MONAI's add softmax=True."
                    )
                if low < high:
                    return form
                failures.insert(0, f"{self.name} is no lower for right logits than for wrong ones.")
        raise UserError(
            f"{failures[0]} A loss is called as loss(logits, targets), and returns a tensor."
        )


def _in_form(targets: Tensor, form: str) -> Tensor:
    if form == "probabilities":
        return targets
    return targets.max(1, keepdim=form == "indices with a channel").indices
