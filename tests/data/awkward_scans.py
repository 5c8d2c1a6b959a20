"""Synthetic bodies with one bright disc, to which tests add the traits of real files."""

import numpy as np
from data.generated_scans import describe, save

import segexp

SHORT_RUN = (
    *("data=folder", "data.patch_size=32", "data.context=0", "model.channels=8", "model.depth=2"),
    *("optim.lr=0.02", "augment=none", "trainer.validations=0", "trainer.accelerator=cpu"),
    "logger=none",
)


def body(seed, ct=False, shape=(48, 48, 6)):
    rng = np.random.default_rng(seed)
    x, y, _ = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij")
    inside, disc = np.hypot(x, y) < 0.9, np.hypot(x - rng.uniform(-0.3, 0.3), y) < 0.3
    image = np.where(inside, 40 + 100 * disc, -1000) if ct else 20 + 200 * inside + 200 * disc
    return (image + rng.normal(0, 8, shape)).astype(np.int16), disc.astype(np.uint8)


def write_cases(root, pairs, **description):
    for number, (image, labels) in enumerate(pairs):
        save(root / "images" / f"c{number}.nii.gz", image)
        save(root / "labels" / f"c{number}.nii.gz", labels)
    if description:
        describe(root, **description)
    return root


def train_on(root, *overrides, steps=60):
    place = f"data.root={root}", f"output_dir={root.with_name('outputs')}"
    return segexp.fit(*SHORT_RUN, *place, f"trainer.max_steps={steps}", *overrides)


def dice(pred, truth):
    return 2 * np.sum((pred > 0) & (truth > 0)) / (np.sum(pred > 0) + np.sum(truth > 0))
