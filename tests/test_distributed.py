"""Two gloo processes against one."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import TOY, TOY_SCHEMA, p2v, p2v_json, toy_batch, toy_settings, within_memory

from p2v import distributed, tasks
from p2v.data.naming import open_data
from p2v.hardware import Hardware
from p2v.training.loop import Trainer
from p2v.training.run import Run
from p2v.training.step import Step

NAMES = ("point2vec", "modelnet40", "shapenetpart")


def torchrun(*words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [*launcher, f"--master-port={port}", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def gradients_and_statistics(name):
    """Of one step on this process's share of a batch, with nothing drawn at random."""
    quiet = {
        "model__drop_path": 0,
        "model__attention_dropout": 0,
        "head__dropout": 0,
        "train__frozen_epochs": 0,
    }
    task = tasks.build(toy_settings(name, **quiet), TOY_SCHEMA)
    step = Step(task, Hardware(torch.device("cpu"), "fp32"), 10)
    step.task.forward = step.task.loss
    step.task.backbone.centers = step.task.shuffled_centers = lambda points: points[:, :8]
    step({key: rows.chunk(distributed.size())[distributed.rank()] for key, rows in toy_batch().items()}, 0)
    moments = {key: step.optimizer.moments(weight).get("exp_avg") for key, weight in task.named_parameters()}
    return moments | {key: buffer for key, buffer in task.named_buffers() if "running" in key}


def test_gradients_and_statistics_match_one_process():
    process = torchrun(__file__)
    assert process.wait() == 0, process.communicate()[1]
    for name in NAMES:
        torch.testing.assert_close(torch.load(f"{name}.pt"), gradients_and_statistics(name), atol=2e-6, rtol=1e-3)


def test_a_run_moves_between_one_process_and_two(shapes, trained):
    command = ["finetune", "--task", "classification", "--checkpoint", trained / "backbone", "--data", shapes]
    command += [*TOY, "--epochs", 30, "--out", "run"]
    process, run = torchrun("-m", "p2v", *command), Run(Path("run"))
    while len(run.metrics()) < 5 and process.poll() is None:
        time.sleep(0.01)
    process.terminate()
    assert process.communicate()[1].count("Stopped at step") == 1
    assert not run.finished
    assert "Resuming" in p2v(*command).stderr
    assert [row["step"] for row in run.metrics() if "loss" in row] == list(range(1, 151))


@pytest.mark.parametrize("command", [["pretrain", "small"], ["finetune", "--task", "classification", "--seeds", 2]])
def test_one_process_writes_and_each_shape_is_scored_once(shapes, trained, command):
    command = command + ["--checkpoint", trained / "backbone"] * (command[0] == "finetune")
    output, errors = torchrun("-m", "p2v", *command, "--data", shapes, *TOY, "--epochs", 3, "--json").communicate()
    assert output and "Warning" not in errors, errors
    scores = json.loads(output)
    alone, first = (
        p2v_json("eval", scores["runs"][0], "--data", shapes),
        Run(Path(scores["runs"][0])).results(),
    )
    assert (scores["count"], alone["accuracy"]) == (20, first.get("accuracy", first.get("probe_accuracy")))


def test_every_process_moves_its_next_save_on(shapes):
    settings = toy_settings("small", machine__save_seconds=100)
    data = tasks.kind_of(settings).splits(open_data(str(shapes)), settings)
    trainer = Trainer(tasks.build(settings, data.schema), data, Run(Path("run")), Hardware.choose("cpu"), [])
    trainer.writes, trainer.next_save = False, 0
    trainer.save(resumable=True)
    assert trainer.next_save > time.monotonic() and not Path("run").exists()


def pass_size_when_one_process_is_short_of_memory():
    step = Step(tasks.build(toy_settings("modelnet40"), TOY_SCHEMA), Hardware(torch.device("cpu"), "fp32"), 10)
    step.task.loss = within_memory(step.task.loss, clouds=8 - 3 * distributed.rank())
    step(toy_batch(), 0)
    return step.micro_batch


if __name__ == "__main__":
    with distributed.joined(torch.device("cpu")):
        assert pass_size_when_one_process_is_short_of_memory() == 4
        for task_name in NAMES:
            result = gradients_and_statistics(task_name)
            if distributed.rank() == 0:
                torch.save(result, f"{task_name}.pt")
