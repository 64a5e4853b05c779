"""`make bench`: p2v beside plain.py. Each has a process, for honest peak memory, and they take steps in turn."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from p2v.cli import display
from p2v.errors import P2VError, require
from p2v.experiments.timing import RECIPES, Job
from p2v.hardware import Hardware, keep_freed_memory
from p2v.progress import track
from p2v.settings import Model
from p2v.tables import Table

_workload: Callable[[], object]


def _start(job: Job, plain: bool) -> None:
    global _workload
    if plain:
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # torch-fps builds with ninja
        _workload = _baseline(job)
    else:
        keep_freed_memory()  # as the command line does
        _workload = job.workload()


def _baseline(job: Job) -> Callable[[], object]:
    import plain

    device = job.hardware.device.type
    if job.name == "fps":
        clouds = torch.randn(job.batch_size, job.stored_points, 3, device=device)
        return lambda: plain.farthest(clouds, job.settings.data.points)
    if job.settings.model.dim != Model().dim:
        return _resized_pretraining(job)
    return plain.workload(job.name, job.batch_size, device, job.hardware.precision == "bf16")


def _resized_pretraining(job: Job) -> Callable[[], object]:
    """The baseline's layers at a recipe's sizes, on clouds that need no resampling."""
    import plain

    settings, size, device = job.settings, job.settings.model, job.hardware.device
    student, decoder = (
        plain.Transformer(size.dim, depth, size.heads, size.drop_path, size.attention_dropout)
        for depth in (size.depth, settings.decoder.depth)
    )
    tokenizer = plain.Tokenizer(size.dim, size.patches, size.patch_size, size.tokenizer_width)
    model = plain.Pretraining(tokenizer, student, decoder).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    clouds = torch.randn(job.batch_size, settings.data.points, 3, device=device)

    def step() -> None:
        points = plain.augment(clouds, 0.2, settings.augment.rotate)
        with job.hardware.autocast():
            loss = model(points)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        model.update_teacher(settings.teacher.tau_start)

    return step


def _step(job: Job) -> float:
    return job.seconds(_workload)


def side_by_side(job: Job, steps: int) -> list[str]:
    require("torch_fps", "bench", "The baseline")
    if job.hardware.precision == "fp16" or (job.settings.model.dim != Model().dim and job.name != "pretrain"):
        raise P2VError("The baseline runs in fp32 or bf16, and at other sizes than the paper's only for pretrain.")
    with job.process() as ours, job.process() as theirs:
        seconds: dict[Any, list[float]] = {ours: [], theirs: []}
        with track(job.name, job.warm_up_steps + steps, "steps") as advance:
            for started in [side.submit(_start, job, side is theirs) for side in seconds]:
                started.result()
            for _ in range(job.warm_up_steps + steps):
                for side, times in seconds.items():
                    times.append(side.submit(_step, job).result())
                advance(1, "")
        fast, plain = (job.figures(times, side.submit(job.peak_memory).result()) for side, times in seconds.items())
    rates = [side["clouds_per_second"] for side in (fast, plain)]
    memory = " / ".join(f"{side['peak_memory_bytes'] / 1e6:,.0f}" for side in (fast, plain))
    return [job.name, str(job.batch_size), "{:,.1f} / {:,.1f}".format(*rates), memory, f"{rates[0] / rates[1]:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=[*RECIPES, "all"], default="all")
    for option, kind in (("steps", int), ("batch-size", int), ("recipe", str), ("device", str), ("precision", str)):
        parser.add_argument(f"--{option}", type=kind)
    args = parser.parse_args()
    with display.attached():
        hardware = Hardware.choose(args.device, args.precision)
        names = RECIPES if args.job == "all" else [args.job]
        jobs = [Job.named(name, hardware, args.recipe, {}, args.batch_size) for name in names]
        rows = [side_by_side(job, args.steps or (30 if hardware.cuda else 5)) for job in jobs]
    display.show(Table(f"p2v / plain on {hardware}", ["Job", "Batch", "Clouds/s", "Peak MB", "Speed-up"], rows))


if __name__ == "__main__":
    try:
        main()
    except P2VError as error:
        sys.exit(str(error))
