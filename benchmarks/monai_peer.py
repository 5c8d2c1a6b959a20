"""Training with MONAI and Lightning, as a competent user would write it. The benchmarks' peer.

python benchmarks/monai_peer.py --acdc ACDC --steps 1700 --tuned    a DynUNet on fold 0, scored
python benchmarks/monai_peer.py --like RUN --steps 100 --tuned      RUN's network and data, unscored

From segexp it takes the split and the post-processing; with --like also the network, the grid, the
patch and the batch size, in 2D or 3D. Its last line of output is JSON.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, set_track_meta
from monai.losses import DiceCELoss
from monai.networks.nets import DynUNet
from timing import UNTIMED_STEPS

from segexp.data.dataset import open_dataset
from segexp.data.planning.components import keep_largest_component
from segexp.inference.loading import load_member
from segexp.records.folders import RunFolder
from segexp.specs.data import DataSpec

KEYS = ("image", "label")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BF16 = DEVICE == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)


@dataclass
class Setup:
    network: torch.nn.Module
    data: DataSpec
    patch: tuple[int, ...] = (96, 96)
    batch_size: int = 12
    spacing_mm: tuple[float | None, ...] = (None, 1.5, 1.5)  # None keeps the scan's own
    label_ids: tuple[int, ...] | None = None  # those to keep, if not all


def dynunet_on_acdc(root):
    filters = (16, 32, 64, 96, 128)
    network = DynUNet(2, 1, 4, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, filters, norm_name="batch")
    return Setup(network, DataSpec(name="acdc", root=root))


def like(folder):
    run, batch_size = load_member(folder), RunFolder(folder).read_summary().batch_size
    plan, network = run.plan, run.network.train()
    spacing_mm = plan.slice_spacing_mm, plan.spacing_mm, plan.spacing_mm
    return Setup(network, run.spec.data, plan.patch_size, batch_size, spacing_mm, (*plan.classes,))


def load_volume(setup, case):
    """The resampled image and label, and the untouched label, as (1, slices, rows, columns)."""
    read = T.LoadImage(ensure_channel_first=True)
    image, label = read(case.images[0]), read(case.label).as_tensor().permute(0, 3, 1, 2)
    axes = zip(label.shape[1:], image.pixdim[[2, 0, 1]].tolist(), setup.spacing_mm, strict=True)
    size = [round(length * own / (wanted or own)) for length, own, wanted in axes]
    image = T.NormalizeIntensity()(image).as_tensor().permute(0, 3, 1, 2)
    resize = partial(torch.nn.functional.interpolate, size=size)
    resized = resize(label[None], mode="nearest-exact")[0]
    if setup.label_ids:
        indices = torch.zeros(256)
        indices[list(setup.label_ids)] = torch.arange(1.0, len(setup.label_ids) + 1)
        resized = indices[resized.long()]
    return resize(image[None], mode="trilinear")[0], resized, label


def training_data(setup, cases):
    """As in segexp, a 3D patch is turned and zoomed within its slices."""
    with ThreadPoolExecutor() as pool:
        pairs = [volumes[:2] for volumes in pool.map(partial(load_volume, setup), cases)]
    *depth, rows, columns = setup.patch
    if not depth:
        pairs = [pair for x, y in pairs for pair in zip(x.unbind(1), y.unbind(1), strict=True)]
    window = (*depth, round(1.5 * rows), round(1.5 * columns))
    transforms = [
        T.SpatialPadd(KEYS, window),
        T.FgBgToIndicesd("label"),
        T.RandCropByPosNegLabeld(
            KEYS, "label", window, 85, 15, 1, None, 0, "label_fg_indices", "label_bg_indices"
        ),
        T.SelectItemsd(KEYS),
        T.RandAffined(
            KEYS,
            setup.patch,
            prob=1,
            rotate_range=np.radians(25),
            scale_range=(0, 0.2, 0.2) if depth else (0.2, 0.2),
            mode=("bilinear", "nearest"),
            padding_mode="zeros",
            cache_grid=True,
        ),
        T.RandAdjustContrastd("image", prob=1, gamma=(0.63, 1.6)),
        T.RandScaleIntensityd("image", 0.3, prob=1),
        T.RandShiftIntensityd("image", 0.3, prob=1),
        T.RandGaussianNoised("image", prob=1 / 3, std=0.15),
    ]
    samples = [dict(zip(KEYS, pair, strict=True)) for pair in pairs]
    threads = None if depth else 1
    return CacheDataset(
        samples, T.Compose(transforms), num_workers=threads, copy_cache=False, progress=False
    )


class Module(pl.LightningModule):
    def __init__(self, setup, options):
        super().__init__()
        self.options = options
        last = torch.channels_last if len(setup.patch) == 2 else torch.channels_last_3d
        self.layout = last if options.tuned else torch.contiguous_format
        self.network = setup.network.to(memory_format=self.layout)
        self.loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)

    def forward(self, images):
        return self.network(images.contiguous(memory_format=self.layout))

    def training_step(self, batch):
        if self.global_step == UNTIMED_STEPS:
            self.started = time.perf_counter()
        return self.loss(self(batch["image"]).float().contiguous(), batch["label"])

    def configure_optimizers(self):
        options = self.options
        optimiser = torch.optim.AdamW(self.parameters(), options.lr, weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, options.lr, options.steps, pct_start=0.05, anneal_strategy="linear"
        )
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]


@torch.inference_mode()
def mean_dice(setup, module, cases, tuned):
    module.eval().to(DEVICE)
    scores = []
    for case in cases:
        images, _, truth = (volume.transpose(0, 1) for volume in load_volume(setup, case))
        rows, columns = images.shape[-2:]
        padded = torch.nn.functional.pad(images, (0, -columns % 32, 0, -rows % 32))
        with torch.autocast(DEVICE, torch.bfloat16, tuned and HAS_BF16):
            logits = module(padded.to(DEVICE))[..., :rows, :columns]
        native = torch.nn.functional.interpolate(
            logits.float().softmax(1), truth.shape[-2:], mode="bilinear"
        )
        pred, truth = native.max(1).indices.byte().cpu().numpy(), truth[:, 0].numpy()
        pred = keep_largest_component(pred) if tuned else pred
        masks = [(pred == label, truth == label) for label in (1, 2, 3)]
        scores.append([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in masks])
    return float(np.mean(scores))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--acdc")
    source.add_argument("--like", type=Path, metavar="RUN")
    parser.add_argument("--tuned", action="store_true", help="bf16, channels-last, no metadata")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--lr", type=float, default=6e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=max((os.cpu_count() or 1) - 2, 0))
    options = parser.parse_args()

    pl.seed_everything(options.seed, workers=True, verbose=False)
    setup = like(options.like) if options.like else dynunet_on_acdc(options.acdc)
    dataset = open_dataset(setup.data)
    data = training_data(setup, dataset.cases("train"))
    set_track_meta(not options.tuned)
    sampler = torch.utils.data.RandomSampler(data, num_samples=options.steps * setup.batch_size)
    on_gpu = DEVICE == "cuda"
    multiprocessing.set_start_method("fork", force=True)  # or each loader unpickles the cache
    loader = DataLoader(
        data, options.workers, batch_size=setup.batch_size, sampler=sampler, pin_memory=on_gpu
    )
    module = Module(setup, options)
    pl.Trainer(
        devices=1,
        max_steps=options.steps,
        precision="bf16-mixed" if options.tuned and HAS_BF16 else "32-true",
        benchmark=options.tuned,
        barebones=True,
    ).fit(module, loader)
    seconds = time.perf_counter() - module.started
    result = {"patches_per_second": (options.steps - UNTIMED_STEPS) * setup.batch_size / seconds}
    if options.acdc:
        set_track_meta(True)
        torch.backends.cudnn.benchmark = False
        result["dice"] = mean_dice(setup, module, dataset.cases("val"), options.tuned)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
