"""ACDC with MONAI and Lightning, as a competent user would write it. The peer in training.py.

python benchmarks/monai_peer.py ACDC --steps 3000 --lr 3e-3 --tuned

From segexp it takes the split, the post-processing and, on request, the network. Its last line
of output is JSON.
"""

import argparse
import json
import os
import time

import numpy as np
import pytorch_lightning as pl
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, set_track_meta
from monai.losses import DiceCELoss
from monai.networks.nets import DynUNet

from segexp import UNet
from segexp.data.dataset import open_dataset
from segexp.data.planning.components import keep_largest_component
from segexp.specs.data import DataSpec

KEYS = ("image", "label")
SPACING_MM = 1.5
UNTIMED_STEPS = 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BF16 = DEVICE == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)


def load_volume(case):
    read = T.LoadImage(ensure_channel_first=True)
    image, label = read(case.images[0]), read(case.label)
    size = (np.multiply(image.shape[1:3], image.pixdim[:2].numpy()) / SPACING_MM).round()
    size = size.astype(int).tolist()
    image = T.NormalizeIntensity()(image).as_tensor().permute(3, 0, 1, 2)
    label = label.as_tensor().permute(3, 0, 1, 2)
    resize = torch.nn.functional.interpolate
    return resize(image, size, mode="bilinear"), resize(label, size, mode="nearest-exact"), label


def training_data(cases, patch):
    slices = [
        {"image": image, "label": label}
        for case in cases
        for image, label in zip(*load_volume(case)[:2], strict=True)
    ]
    window = (round(1.5 * patch),) * 2
    modes = ("bilinear", "nearest")
    transforms = [
        T.SpatialPadd(KEYS, window),
        T.FgBgToIndicesd("label"),
        T.RandCropByPosNegLabeld(
            KEYS, "label", window, 85, 15, 1, None, 0, "label_fg_indices", "label_bg_indices"
        ),
        T.SelectItemsd(KEYS),
        T.RandAffined(
            KEYS,
            (patch, patch),
            prob=1,
            rotate_range=np.radians(25),
            scale_range=(0.2, 0.2),
            mode=modes,
            padding_mode="zeros",
            cache_grid=True,
        ),
        T.RandAdjustContrastd("image", prob=1, gamma=(0.63, 1.6)),
        T.RandScaleIntensityd("image", 0.3, prob=1),
        T.RandShiftIntensityd("image", 0.3, prob=1),
        T.RandGaussianNoised("image", prob=1 / 3, std=0.15),
    ]
    return CacheDataset(slices, T.Compose(transforms), copy_cache=False, progress=False)


def build_network(name):
    if name == "segexp":
        choices = {"stem": "patch", "lateral": "add", "upsampling": "nearest"}
        return UNet(1, 4, depth=5, channels=32, max_channels=96, **choices)
    filters = (16, 32, 64, 96, 128)
    return DynUNet(2, 1, 4, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, filters, norm_name="batch")


class Module(pl.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.options = options
        self.layout = torch.channels_last if options.tuned else torch.contiguous_format
        self.network = build_network(options.network).to(memory_format=self.layout)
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
def mean_dice(module, cases, tuned):
    module.eval().to(DEVICE)
    scores = []
    for case in cases:
        images, _, truth = load_volume(case)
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
    parser.add_argument("acdc")
    parser.add_argument("--tuned", action="store_true", help="bf16, channels-last, no metadata")
    parser.add_argument("--network", choices=("dynunet", "segexp"), default="dynunet")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--patch", type=int, default=96)
    parser.add_argument("--batch", type=int, default=12)
    parser.add_argument("--workers", type=int, default=max((os.cpu_count() or 1) - 2, 0))
    parser.add_argument("--unscored", action="store_true")
    options = parser.parse_args()

    pl.seed_everything(0, workers=True, verbose=False)
    dataset = open_dataset(DataSpec(name="acdc", root=options.acdc))
    data = training_data(dataset.cases("train"), options.patch)
    set_track_meta(not options.tuned)
    sampler = torch.utils.data.RandomSampler(data, num_samples=options.steps * options.batch)
    on_gpu = DEVICE == "cuda"
    loader = DataLoader(
        data, options.workers, batch_size=options.batch, sampler=sampler, pin_memory=on_gpu
    )
    module = Module(options)
    pl.Trainer(
        devices=1,
        max_steps=options.steps,
        precision="bf16-mixed" if options.tuned and HAS_BF16 else "32-true",
        benchmark=options.tuned,
        barebones=True,
    ).fit(module, loader)
    seconds = time.perf_counter() - module.started
    result = {"slices_per_second": (options.steps - UNTIMED_STEPS) * options.batch / seconds}
    if not options.unscored:
        set_track_meta(True)
        torch.backends.cudnn.benchmark = False
        result["dice"] = mean_dice(module, dataset.cases("val"), options.tuned)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
