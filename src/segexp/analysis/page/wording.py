"""What an analysis says, in sentences."""

from collections.abc import Iterator, Sequence

from segexp.analysis.disagreement import Disagreement
from segexp.analysis.findings import Findings
from segexp.analysis.page.mosaics import MOST_KERNELS, SPECTRUM_DECIBELS
from segexp.analysis.suggestion import STARVED_SHARE
from segexp.reporting.table import counted, number
from segexp.training.callbacks.gradients import NEAR_ZERO

_FEW_CASES = 4
_MOSTLY = 0.9

CANDIDATES = (
    "Slimmer networks. Dice lost is what this run loses when it is cut down and not retrained; "
    "up to {margin:g} counts as none."
)
LEVELS = (
    "Level 1 is the finest. To cut a level off, its signal to the decoder above is replaced by its "
    "mean, which silences all the levels below it too. A level is idle if that costs at most "
    "{margin:g} Dice, and dead if its gradient-to-weight ratio is also under "
    f"{STARVED_SHARE:.0%} of the largest."
)
LEVEL_TABLE = "Levels. The Dice lost by cutting each one off, and its gradients."
UNCUT_LEVELS = "Levels. Only those of segexp's U-Net can be cut off, so here are gradients alone."
GRADIENTS = (
    "Gradients of the run's own loss on its own training batches, at the final weights and without "
    f"deep supervision. Near zero means below {NEAR_ZERO:g}. Adam and Muon rescale "
    "gradients, so a small one does not show that a layer is idle; the Dice lost does."
)
FIRST_AND_BOTTOM = "Gradients at the top and at the bottom. Each panel has a scale of its own."
HISTOGRAMS = (
    "A histogram per layer, from input to output; U marks upsampling. The dashed line is near "
    "zero, and the leftmost bin also holds exact zeros."
)
RECORDED = "Gradient flow during training: the median of each level's layers."
FILTERS = (
    "Similarity is the share of a layer's energy that is left when each kernel is replaced by its "
    "mean: 1 for box filters, 1/N for random kernels of N cells, and 0 for pure edge detectors. "
    "model.uniform_layers asks for more: the same weight for every input channel too. "
    '"As one filter" is the share that is left then.'
)
UNIFORMITY = (
    "Each layer against the range that 95% of random layers of its shape fall in, and the Dice "
    "lost when its kernels alone are replaced by their means."
)
FILTER_TABLE = (
    "Filters. Dice lost is for making that layer's kernels uniform. Fine detail is the share of "
    "its output's power above a quarter of a cycle per pixel, on the slice below."
)
FIRST_LAYER = (
    f"The frequency response of the first layer's kernels (up to {MOST_KERNELS}), beside the box "
    "filter's. Zero frequency is at the centre, and bright is each one's largest gain."
)
RESPONSES = "Frequency responses by layer: the box filter, all kernels together, and the strongest."
FEATURES = (
    "For each layer, the four channels that vary most on this slice, before norm and activation. "
    "Below each is its spectrum under a Hann window, with zero frequency at the centre and "
    f"{SPECTRUM_DECIBELS} dB from bright to black."
)
NOTHING_SHARED = (
    "The runs share no validation case or no class, so their predictions are not compared. "
    "Take runs of the same split and fold."
)
DISAGREEMENT = "Each run against the reference, and against the other."
GROUPS = {
    "case": "By case. The most disputed ones, in 3D; the CSV file has all.",
    "position": "By position. Thirds of the labelled slices, with all their pixels pooled.",
    "size": "By size. Quartiles of the reference structure's area, with all their pixels pooled.",
}
GALLERIES = {
    "differences": (
        "The largest differences",
        "The slices on which the runs differ most, one per case. The top row is the reference.",
    ),
    "failures": (
        "The largest shared failures",
        "The slices with the most pixels that both runs have wrong. The top row is the reference.",
    ),
}


def advice(run: Findings) -> str:
    suggestion = run.suggestion
    if suggestion.obstacle:
        return f"No suggestion. {suggestion.obstacle}"
    options = [
        f"{one.name} ({counted(one.parameters_saved, 'parameter')} and "
        f"{one.flops_saved_share:.0%} of training FLOPs saved)"
        for one in suggestion.to_try
    ]
    if suggestion.promising:
        return f"Worth trying: {' and '.join(options)}."
    return (
        "Each level and early filter is in use, though retraining may make up for a small cut: "
        f"{' or '.join(options)}."
    )


def scope(run: Findings) -> str:
    subject, ablation, batches = run.subject, run.ablation, run.gradients.batches
    summary, kind = subject.summary, "validation" if subject.dataset.cases("val") else "training"
    return (
        f"{subject.title} on {summary.data.name}, with "
        f"{counted(summary.parameters.trainable, 'trainable parameter')}. Lost Dice is measured on "
        f"{len(ablation.cases)} of its {counted(len(subject.cases), f'{kind} case')}, where it "
        f"scores {number(ablation.dice, 3)}, and gradients on {batches} of its batches."
    )


def confirmation(run: Findings) -> str:
    names = " and ".join(one.name for one in run.suggestion.to_try)
    return f"Only training can settle it. This sweep sets {names} against the run, on three seeds:"


def caveats(runs: Sequence[Findings]) -> Iterator[str]:
    if runs[0].subject.summary.data.synthetic:
        yield "The data are synthetic."
    for run in runs:
        if run.subject.summary.status == "collapsed":
            yield run.heading("The run collapsed: its output ignores its input.")
        if run.subject.segmenter.plan.spatial_dims == 3:
            yield run.heading(
                "The network is 3D. Responses and spectra are those in the plane of the slices."
            )
        if not run.subject.dataset.cases("val"):
            yield run.heading("The run has no validation cases, so Dice is on training cases.")
        if len(run.ablation.cases) < min(_FEW_CASES, len(run.subject.cases)):
            count = counted(len(run.ablation.cases), "case")
            yield run.heading(f"Lost Dice rests on only {count}. cases=N measures more.")


def not_applicable(runs: Sequence[Findings]) -> Iterator[str]:
    """What cannot be measured on a network from elsewhere."""
    for run in runs:
        name = run.subject.segmenter.spec.model.architecture
        if not run.subject.layers:
            yield run.heading(
                f"{name} has no convolution with plain weights, so gradient flow, filters and "
                "feature maps do not apply."
            )
        elif not run.features:
            yield run.heading(
                f"All convolutions of {name} are 1 x 1 or upsample, so filters and feature maps do "
                "not apply."
            )
        elif (share := run.subject.convolution_share) < _MOSTLY:
            yield run.heading(
                f"Only convolutions are analysed, and they hold {share:.0%} of {name}'s weights."
            )


def difference(found: Disagreement) -> str:
    cases = found.by_case()
    a, b, between = (number(cases[key].mean(), 3) for key in ("dice_a", "dice_b", "agreement"))
    text = f"Run A scores {a} and run B {b}; with each other they agree to a Dice of {between}."
    if not found.differences:
        return text
    position, size = (
        found.by(column).query("true_px > 0").nsmallest(1, "agreement")[column].tolist()
        for column in ("position", "size")
    )
    where = f" They agree least at the {position[0]}, and on areas of {size[0]}." if size else ""
    return text + where


def difference_scope(found: Disagreement) -> str:
    cases = counted(found.slices["case"].nunique(), "shared validation case")
    classes = ", ".join(found.slices["class"].unique())
    return (
        f"Means over {cases} and the classes {classes}. Two seeds of one network "
        "disagree too: compare with such a pair before crediting a difference to the design."
    )
