import copy
import json
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    TEACHER,
    TOY,
    TOY_SCHEMA,
    cloud,
    p2v,
    p2v_json,
    refusal,
    same_weights,
    save,
    start,
    toy_batch,
    toy_settings,
    weights,
    within_memory,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import p2v as library
from p2v import recipe, tasks
from p2v.data.naming import open_data
from p2v.data.splits import Subset
from p2v.data.store import Store
from p2v.files import locked
from p2v.hardware import Hardware
from p2v.tasks.classification import Classifier
from p2v.training.muon import Muon
from p2v.training.optimizer import learning_rate
from p2v.training.run import Run
from p2v.training.step import Step

CPU = Hardware(torch.device("cpu"), "fp32")


def pretrain(shapes, *more, name="small"):
    return ["pretrain", name, "--data", shapes, *TOY, "--epochs", 2, *more]


def stop_at(monkeypatch, stop_number):
    """Ctrl-C arrives during one step."""
    real = Step.__call__

    def step(self, batch, number):
        if number == stop_number:
            signal.raise_signal(signal.SIGINT)
        real(self, batch, number)

    monkeypatch.setattr(Step, "__call__", step)


def test_a_run_folder_describes_itself_and_is_not_repeated(shapes):
    scores = p2v_json(*pretrain(shapes))
    assert {"probe_accuracy", "untrained_probe_accuracy", "target_rank", "token_spread"} <= scores.keys()
    record = json.loads(Path("runs/small/run.json").read_text())
    assert (record["format_version"], record["versions"]["torch"]) == (2, torch.__version__)
    assert [row["step"] for row in Run(Path("runs/small")).metrics() if "loss" in row] == list(range(1, 11))
    assert "already finished" in p2v(*pretrain(shapes)).stderr


def test_other_settings_never_overwrite_a_run(shapes):
    p2v(*pretrain(shapes))
    before = Path("runs/small/checkpoint.pt").read_bytes()
    other = pretrain(shapes, "--set", "mask.ratio=0.5")
    assert "mask.ratio is 0.65, not 0.5" in refusal(*other, "--out", "runs/small")
    assert "runs/small-2" in p2v(*other).stdout
    assert "holds other files" in refusal(*other, "--out", shapes)
    assert Path("runs/small/checkpoint.pt").read_bytes() == before


def test_two_processes_cannot_share_a_run(shapes):
    with locked(Path("busy/.lock"), ""):
        assert "in use by another process" in refusal(*pretrain(shapes, "--out", "busy"))


@pytest.mark.parametrize(
    ("command", "step"),
    [
        (["pretrain", "point2vec", *TEACHER], 6),
        (["pretrain", "point2vec-fast", *TEACHER], 6),
        (["finetune", "--task", "classification"], 4),  # frozen, at the end of an epoch
        (["finetune", "--task", "classification"], 12),  # unfrozen
        (["finetune", "--task", "segmentation"], 14),  # the last step
    ],
)
def test_a_stopped_run_ends_bit_identical(shapes, trained, monkeypatch, command, step):
    command = [*command, "--data", shapes, *TOY, "--epochs", 3]
    command += ["--checkpoint", trained / "backbone"] * (command[0] == "finetune")
    p2v(*command, "--out", "whole")
    stop_at(monkeypatch, step)
    assert f"Stopped at step {step + 1} of 15" in p2v(*command, "--out", "parts", status=130).stderr
    assert "Resuming" in p2v(*command, "--out", "parts").stderr
    assert same_weights("whole", "parts")
    curves = EventAccumulator("parts/tensorboard", purge_orphaned_data=False).Reload().Scalars("loss")
    losses = [(row["step"], pytest.approx(row["loss"])) for row in Run(Path("whole")).metrics() if "loss" in row]
    assert [(point.step, point.value) for point in curves] == losses
    assert Run(Path("whole")).metrics() == Run(Path("parts")).metrics()


def test_a_killed_run_ends_bit_identical(shapes):
    # Saving after every step makes it likely that a kill lands inside a write.
    command = pretrain(shapes, "--epochs", 24, "--set", "machine.save_seconds=0")
    p2v(*command, "--out", "whole", "--set", "machine.save_seconds=60")
    run, draw = Run(Path("parts")), random.Random(0)
    for ending, reached, status in (
        (signal.SIGKILL, 5, -9),
        (signal.SIGTERM, 25, 143),
        (signal.SIGKILL, 45, -9),
    ):
        process = start(*command, "--out", "parts")
        while len(run.metrics()) < reached and process.poll() is None:
            time.sleep(0.005)
        time.sleep(draw.random() / 30)
        process.send_signal(ending)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == status
    p2v(*command, "--out", "parts")
    assert same_weights("whole", "parts")
    assert Run(Path("whole")).metrics() == run.metrics()


@pytest.mark.parametrize("out", [[], ["--out", "runs/mine"]])
def test_a_stopped_run_keeps_its_data_and_settings_whatever_changes(monkeypatch, out):
    for number in range(20):
        save(f"scans/{number}.npy", cloud(number=number))
    Path("mine.toml").write_text('extends = "small"')
    command = pretrain("scans", *out, name="mine.toml")
    p2v(*command, "--out", "whole")
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        p2v(*command, status=130)
    save("scans/0.npy", cloud("lamp"))
    save("scans/added.npy", cloud("mug"))
    assert len(open_data("scans").sizes) == 21  # another command brings the store up to date
    Path("mine.toml").write_text('extends = "small"\nmask.ratio = 0.5')
    said = p2v(*command).stderr
    assert "Resuming runs/mine" in said and "such as mask.ratio=0.65" in said and "data that it began with" in said
    assert same_weights("whole", "runs/mine")
    assert [path.suffix for path in Path("prepared/cache").iterdir()] == [".h5"]  # the old data is let go
    assert "mask.ratio is 0.65, not 0.5" in refusal(*command, "--out", "runs/mine")


def test_another_command_does_not_resume_a_stopped_run(shapes, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        p2v(*pretrain(shapes, "--set", "mask.ratio=0.5"), status=130)
    assert p2v_json(*pretrain(shapes))["runs"] == ["runs/small-2"]


@pytest.mark.parametrize("count", [2, 3, 9])
def test_fewer_shapes_than_a_batch_and_a_last_batch_of_one(count):
    for number in range(count):
        save(f"few/train/{'ab'[number % 2]}/{number}.npy", cloud(number=number))
    save("few/test/a/t.npy", cloud("lamp"))
    assert (
        p2v_json("finetune", "--task", "classification", "--scratch", "--data", "few", *TOY, "--epochs", 3)["count"]
        == 1
    )
    assert len([row for row in Run(Path("runs/classification-scratch")).metrics() if row.get("loss")]) == 3


def test_freezing_holds_only_the_transformer(shapes, trained):
    command = ["finetune", "--task", "classification", "--data", shapes, *TOY, "--epochs", 2]
    p2v(*command, "--checkpoint", trained / "backbone", "--set", "train.frozen_epochs=2", "--out", "frozen")
    before, frozen, thawed = weights(trained / "backbone"), weights("frozen"), weights(trained / "classifier")
    for name in (name for name in frozen if name.startswith("backbone.") and name.endswith("weight")):
        assert torch.equal(before[name], frozen[name]) == name.startswith("backbone.encoder."), name
        assert not torch.equal(before[name], thawed[name])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["point2vec", "point2vec-fast", "shapenetpart"])
def test_a_batch_that_is_not_finite_leaves_no_trace(name, precision):
    task = tasks.build(toy_settings(name, train__warmup_epochs=0), TOY_SCHEMA)
    step, bad = Step(task, Hardware(CPU.device, precision), 10), toy_batch()
    bad["points"][0] = torch.nan
    for number in range(6):
        step(toy_batch(), number)
    before = {key: value.clone() for key, value in task.state_dict().items() if "teacher" not in key}
    skipped = step.counters["skipped"].item()
    step(bad, 6)
    assert all(torch.equal(value, task.state_dict()[key]) for key, value in before.items())
    assert step.counters["skipped"] == skipped + 1 < 6
    step(toy_batch(), 7)
    assert all(value.isfinite().all() for value in task.state_dict().values())
    assert not torch.equal(before["backbone.position.0.weight"], task.backbone.position[0].weight)


def test_repeated_failures_stop_the_run_and_keep_the_checkpoint(shapes, monkeypatch):
    real = Step.__call__
    monkeypatch.setattr(
        Step, "__call__", lambda self, batch, n: real(self, {**batch, "points": batch["points"] / (n < 5)}, n)
    )
    assert "no longer finite" in refusal(*pretrain(shapes, "--epochs", 9, "--set", "machine.save_seconds=0"))
    assert torch.load("runs/small/checkpoint.pt", weights_only=True)["training"]["step"] == 5


def test_accumulation_gives_the_gradient_of_the_whole_batch(monkeypatch):
    losses = []
    for micro_batch in (8, 3):
        task = tasks.build(toy_settings("modelnet40", machine__micro_batch=micro_batch), TOY_SCHEMA)
        # Without randomness or batch statistics, the passes must add up exactly.
        step = Step(task, CPU, 10)
        monkeypatch.setattr(step.task, "train", lambda task=step.task: torch.nn.Module.train(task, False))
        monkeypatch.setattr(step.task, "forward", step.task.loss)
        step(toy_batch(), 0)
        losses.append((step.counters["loss_sum"], step.optimizer.moments(task.head[0].weight)["exp_avg"]))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_running_out_of_memory_halves_the_passes_and_a_resumed_run_keeps_them(shapes, monkeypatch, precision):
    command = ["finetune", "--task", "classification", "--scratch", "--data", shapes, *TOY, "--epochs", 2]
    command += ["--precision", precision]
    expected = p2v_json(*command, "--out", "told", "--set", "machine.micro_batch=2")
    with monkeypatch.context() as patch:
        patch.setattr(Classifier, "loss", within_memory(Classifier.loss, clouds=1))
        assert "machine.micro_batch" in refusal(*command, "--out", "hopeless")
    with monkeypatch.context() as patch:
        patch.setattr(Classifier, "loss", within_memory(Classifier.loss, clouds=3))
        stop_at(patch, 2)
        assert "passes of 2 clouds" in p2v(*command, "--out", "found", status=130).stderr
    assert p2v_json(*command, "--out", "found")["accuracy"] == expected["accuracy"]
    assert same_weights("told", "found")


def test_scoring_halves_a_batch_that_does_not_fit(shapes, trained):
    test, task = Subset.of(open_data(str(shapes)), "test"), library.load(trained / "classifier").task
    whole = task.scorer.per_shape(test, CPU, task.probabilities)
    torch.testing.assert_close(task.scorer.per_shape(test, CPU, within_memory(task.probabilities, clouds=3)), whole)


def test_point_mae_does_not_decay_vectors():
    task = tasks.build(toy_settings("point-mae"), TOY_SCHEMA)
    optimizer, before = Step(task, CPU, 1).optimizer, copy.deepcopy(task.state_dict())
    for weight in task.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.rate.fill_(1)
    optimizer.step(unless=torch.tensor(False))
    for name, weight in task.named_parameters():
        torch.testing.assert_close(weight, before[name] * (0.95 if weight.ndim == 2 else 1))


def test_reading_from_disk_trains_like_resident_data(shapes):
    p2v(*pretrain(shapes, "--out", "resident"))
    p2v(*pretrain(shapes, "--out", "streamed", "--set", "machine.resident_gb=1e-9"))
    assert same_weights("resident", "streamed")


def test_validation_chooses_the_epoch_and_its_weights(shapes):
    for path in shapes.glob("*/*/*.npy"):
        split = "val" if path.stem.endswith("2") else path.parts[-3]
        save(Path("three", split, *path.parts[-2:]), np.load(path))
    scores = p2v_json("finetune", "--task", "classification", "--scratch", "--data", "three", *TOY, "--epochs", 9)
    rows = [row for row in Run(Path(scores["runs"][0])).metrics() if "validation" in row]
    chosen = max(reversed(rows), key=lambda row: row["validation"])
    assert (scores["epoch"], scores["accuracy"]) == (chosen["epoch"], chosen["accuracy"])
    assert scores["best_on_test"]["accuracy"] == max(row["accuracy"] for row in rows)
    assert p2v_json("eval", scores["runs"][0], "--data", "three")["accuracy"] == scores["accuracy"]


def test_scoring_again_reads_nothing_and_sees_the_same_points(shapes, monkeypatch):
    test, cpu = Subset.of(open_data(str(shapes)), "test"), Hardware.choose("cpu", "fp32")
    task = tasks.build(toy_settings("modelnet40"), test.store.schema)
    fresh = task.eval().scorer.per_shape(test, cpu, task.probabilities)
    monkeypatch.delattr(Store, "cloud")
    assert torch.equal(task.scorer.per_shape(test, cpu, task.probabilities), fresh)


def test_schedule():
    train = recipe.load("point2vec").settings().train
    rates = [learning_rate(train, epoch) for epoch in (0, 40, 80, 440, 800)]
    assert rates == pytest.approx([1e-6, 5.005e-4, 1e-3, 5.005e-4, 1e-6])


def test_muon_follows_pytorchs():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((8, 24), (24, 8), (8, 24))]
    theirs = [torch.nn.Parameter(matrix.detach().clone()) for matrix in ours]
    fast = Muon(ours, torch.tensor(0.1), 0.05, torch.float32)
    plain = torch.optim.Muon(theirs, 0.1, 0.05, adjust_lr_fn="match_rms_adamw")
    fast.found_inf = torch.zeros(())
    for _ in range(3):
        for first, second in zip(ours, theirs):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        fast.step()
        plain.step()
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)  # PyTorch's works in bf16
