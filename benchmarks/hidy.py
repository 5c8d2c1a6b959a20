"""Train and score every model, and each row of Hidy's Tables 1 and 2, at full size.

    python benchmarks/hidy.py OUTPUT_DIR [key=value ...]

Each gets two steps on generated scans in Synapse's layout. That shows that it runs and what it
costs, and nothing about which is better.
"""

import sys
import time
from pathlib import Path

import segexp
from segexp import pretrain
from segexp.data.photos.shapes import write_shapes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from generated_synapse import TRAIN, write_raw

BRIEFLY = ("experiment=hidy2023", "trainer.max_steps=2", "data.batch_size=2", "logger=none")
MODELS = ("resnet50_unet", "resnet50_attention_unet", "dynunet", "segresnet", "swin_unetr")


def main(output, overrides):
    synapse = write_raw(output / "synapse", TRAIN, shape=(4, 48, 48))
    write_shapes(shapes := output / "shapes", train_per_class=1, val_per_class=1)
    pretrain.main([*BRIEFLY, f"data.root={shapes}", f"output_dir={output}", "optim.lr=0.01"])
    weights = max(output.glob("pretrain/*/*/encoders/*"), key=lambda file: file.stat().st_mtime)
    rows = [
        *([f"init={name}"] for name in ("he_fan_out", "he_fan_in", "glorot", "orthogonal")),
        ["init=pretrained", f"init.weights={weights}"],
        *([f"downsampling={name}"] for name in ("conv_channel", "conv")),
        *([f"model={name}"] for name in MODELS),
    ]
    common = (*BRIEFLY, "trainer.validations=0", f"data.root={synapse}", f"output_dir={output}")
    print(f"{'':<32}{'status':<11}{'parameters':>12}{'GFLOP/slice':>13}{'Dice':>8}{'CPU s':>7}")
    for row in rows:
        started = time.process_time()
        summary = segexp.fit(*common, *row, *overrides).read_summary()
        dice = summary.scores["val"].mean_dice if summary.scores else float("nan")
        gflop = summary.train_flops / (summary.steps * summary.batch_size) / 1e9
        print(
            f"{row[0]:<32}{summary.status:<11}{summary.parameters.trainable:>12,}{gflop:>13.1f}"
            f"{dice:>8.3f}{time.process_time() - started:>7.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
