"""Training speed on fold 0, side by side with monai_peer.py. Run it on a quiet machine.

python benchmarks/training.py ACDC                       every measure
python benchmarks/training.py ACDC --only throughput     or some: start, share, throughput
python benchmarks/training.py ACDC --checkout FOLDER     against another commit of segexp
python benchmarks/training.py SYNAPSE --only throughput --set data=synapse model=unet3d
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import UNTIMED_STEPS, stopwatch, time_peer, time_python

from segexp.environment import environment
from segexp.records.folders import RunFolder
from segexp.records.tables import read_table

# What the peer's network and optimiser are in the throughput measure.
LIKE_THE_PEER = ("data.context=0", "model.deep_supervision=0", "optim=adamw")
PEERS = ("plain", "tuned")


def train_command(options, *overrides):
    output = f"output_dir={tempfile.mkdtemp(dir=options.scratch)}"
    return ("-m", "segexp.train", *options.set, f"data.root={options.root}", output, *overrides)


def train(options, *overrides):
    budget = f"trainer.max_steps={options.steps}", "trainer.validations=0"
    timing = time_python(*train_command(options, *budget, *overrides), allowed_codes=(0, 3))
    return RunFolder(Path(timing.last_line.removeprefix("Run folder: ")))


def steady_rate(run):
    """Patches per second after the first steps, as the peer measures it."""
    history = read_table(run.history).query(f"step >= {UNTIMED_STEPS}")
    span = history.iloc[-1] - history.iloc[0]
    return span["step"] * run.read_summary().batch_size / span["seconds"]


def start(options):
    helps = [time_python("-m", "segexp.train", "--help").seconds for _ in range(5)]
    waits = []
    for _ in range(4):  # the first fills the cache
        begin = time.perf_counter()
        command = [sys.executable, *train_command(options, "trainer.max_steps=10")]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith("Step 1/"))
            waits.append(time.perf_counter() - begin)
            process.kill()
    print(f"--help: {statistics.median(helps):.2f} s")
    print(f"Warm start to the end of the first step: {statistics.median(waits[1:]):.1f} s")


def share(options):
    import torch

    from segexp.allocator import keep_freed_memory
    from segexp.cli.compose import configure
    from segexp.graphs import GraphedStep
    from segexp.hardware import Hardware
    from segexp.runs.job import prepare
    from segexp.runs.tasks.segmentation import SegmentationTask

    keep_freed_memory()
    task = SegmentationTask(prepare(configure(*options.set, f"data.root={options.root}")))
    hardware = Hardware.choose()
    module = task.build_module().to(hardware.device)
    optimizer = module.build_optimizer()
    batch = {k: v.to(hardware.device) for k, v in next(task.build_data().batches_from(0)).items()}

    def bare_step():
        optimizer.zero_grad()
        with hardware.autocast():
            loss = module.batch_loss(batch)
        loss.backward()
        optimizer.step()

    on_gpu = hardware.device.type == "cuda"
    step = GraphedStep(bare_step, hardware.device) if on_gpu else bare_step
    for count in (UNTIMED_STEPS, options.steps):
        with stopwatch() as timing:
            for _ in range(count):
                step()
            if on_gpu:
                torch.cuda.synchronize()
    bare, whole = count * len(batch["image"]) / timing.seconds, steady_rate(train(options))
    print(
        f"Default recipe: {whole:.0f} patches/s, {whole / bare:.0%} of the bare step ({hardware})"
    )


def against(options):
    """The default recipe here and in another checkout, in turns."""
    rates = {"here": [], options.checkout: []}
    for _ in range(3):
        rates["here"].append(steady_rate(train(options)))
        with environment({"PYTHONPATH": str(Path(options.checkout, "src"))}):
            rates[options.checkout].append(steady_rate(train(options)))
    for name, found in rates.items():
        print(f"{name}: {', '.join(f'{rate:.1f}' for rate in found)} patches/s")
    ours, theirs = map(statistics.median, rates.values())
    print(f"Ratio of the medians: {ours / theirs:.3f}")


def throughput(options):
    run = train(options, *LIKE_THE_PEER)
    ours, hardware = steady_rate(run), run.read_summary().hardware
    print(f"Same network and optimiser: segexp {ours:.1f} patches/s ({hardware})")
    for name in options.peers:
        flags = ("--steps", options.peer_steps or options.steps, *["--tuned"] * (name == "tuned"))
        theirs = time_peer("--like", run.path, *flags)["patches_per_second"]
        print(f"  {name} MONAI {theirs:.1f} patches/s; segexp is {ours / theirs:.2f} times as fast")


def main():
    measures = {measure.__name__: measure for measure in (start, share, throughput)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--set", nargs="+", default=["data=acdc"], metavar="KEY=VALUE")
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--checkout", help="compare the rate with this checkout's, and no more")
    parser.add_argument("--steps", type=int, default=150, help="for rates; use 1000 on a GPU")
    parser.add_argument("--peer-steps", type=int, help="if it should take fewer")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as options.scratch:
        os.environ["WANDB_MODE"] = "offline"
        os.environ.setdefault("SEGEXP_CACHE", f"{options.scratch}/cache")
        for measure in [against] if options.checkout else map(measures.get, options.only):
            measure(options)


if __name__ == "__main__":
    main()
