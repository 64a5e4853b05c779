"""p2v beside the plain baseline: a process each, for honest peak memory, taking steps in turn."""

import logging
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from p2v.benchmarks.jobs import Job
from p2v.errors import P2VError, require
from p2v.hardware import Hardware, keep_freed_memory
from p2v.progress import track
from p2v.settings import Model

_workload: Callable[[], object]


def _settle_in(job: Job) -> None:
    """A new process knows neither the card nor where notices go, and a fallback must not go unseen."""
    logging.getLogger("p2v").addHandler(logging.StreamHandler())
    logging.getLogger("p2v").setLevel(logging.INFO)
    Hardware.choose(str(job.hardware.device))


def _start(job: Job, plain: bool) -> None:
    global _workload
    _settle_in(job)
    if plain:
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # torch-fps builds with ninja
        _workload = _baseline(job)
    else:
        keep_freed_memory()  # as the command line does
        _workload = job.workload()


def _baseline(job: Job) -> Callable[[], object]:
    from p2v.benchmarks import plain

    device = job.hardware.device.type
    if job.name == "fps":
        clouds = torch.randn(job.batch_size, job.stored_points, 3, device=device)
        return lambda: plain.farthest(clouds, job.settings.data.points)
    if job.settings.model.dim != Model().dim:
        return _resized_pretraining(job)
    return plain.workload(job.name, job.batch_size, device, job.hardware.precision == "bf16")


def _resized_pretraining(job: Job) -> Callable[[], object]:
    """The baseline's layers at a recipe's sizes, on clouds that need no resampling."""
    from p2v.benchmarks import plain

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


def _measure(job: Job, steps: int) -> dict[str, Any]:
    _settle_in(job)
    keep_freed_memory()
    return job.measure(steps)


def alone(job: Job, steps: int) -> dict[str, Any]:
    """In a process of its own, whose peak memory owes nothing to earlier jobs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process, track(job.name, None, ""):
        return process.submit(_measure, job, steps).result()


def side_by_side(job: Job, steps: int) -> dict[str, Any]:
    require("torch_fps", "bench", "The baseline")
    if job.hardware.precision == "fp16" or (job.settings.model.dim != Model().dim and job.name != "pretrain"):
        raise P2VError("The baseline runs in fp32 or bf16, and at other sizes than the paper's only for pretrain.")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as theirs:
        seconds: dict[ProcessPoolExecutor, list[float]] = {ours: [], theirs: []}
        with track(job.name, job.warm_up_steps + steps, "steps") as advance:
            for started in [side.submit(_start, job, side is theirs) for side in seconds]:
                started.result()
            for _ in range(job.warm_up_steps + steps):
                for side, times in seconds.items():
                    times.append(side.submit(_step, job).result())
                advance(1, "")
        fast, plain = (job.figures(times, side.submit(job.peak_memory).result()) for side, times in seconds.items())
    return {**fast, "baseline": plain, "speedup": fast["clouds_per_second"] / plain["clouds_per_second"]}
