"""What only a real card can show. `make gpu-check` runs these."""

import gc
import logging

import kernel_cases
import numpy as np
import pytest
import torch
from helpers import EVERY_TASK, TOY, TOY_SCHEMA, cloud, p2v, toy_batch, toy_settings

import p2v as library
from p2v import recipe, tasks
from p2v.data.batches import to_device
from p2v.fast.capture import Recorder
from p2v.geometry import dispatch, grouping, sampling
from p2v.hardware import Hardware
from p2v.training.step import Step

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card: make gpu-check"),
    pytest.mark.filterwarnings("error:.*(capturable|TensorFloat32|broadcast_buffers)"),
]


@pytest.fixture(autouse=True)
def nothing_steps_aside(caplog):
    caplog.set_level(logging.INFO, "p2v")
    yield
    assert not dispatch._failed  # a kernel says so only once
    assert not [record.message for record in caplog.get_records("call") if "slower" in record.message]


@pytest.mark.parametrize(("size", "count"), [(8192, 1024), (1000, 64)])
def test_kernels_match_the_cpu(size, count):
    points = torch.randint(-500, 500, (3, size, 3)).float()
    start = sampling.random_start(points)
    picks = sampling.farthest_points(points.cuda(), count, start.cuda()).cpu()
    assert torch.equal(picks, sampling.farthest_points_plain(points, count, start))
    patches = (grouping.patches_around(p[:, :16], p, 32).cpu() for p in (points.cuda(), points))
    assert torch.equal(*(patch.square().sum(3).sort().values for patch in patches))


@pytest.mark.parametrize("sizes", kernel_cases.ATTENTION)
def test_fused_attention_matches_float64(sizes):
    kernel_cases.check_attention("cuda", *sizes)


@pytest.mark.parametrize("sizes", kernel_cases.PATCHES)
def test_fused_patch_layers_match_float64(sizes):
    kernel_cases.check_patches("cuda", *sizes)


def losses(name, precision, steps=12, **machine):
    settings = toy_settings(name, **{f"machine__{key}": value for key, value in machine.items()})
    task = tasks.build(settings.resized(20).replace({"train.frozen_epochs": 6}), TOY_SCHEMA)
    step, sums = Step(task, Hardware.choose("cuda", precision), 1), []
    batches = [to_device(toy_batch(seed=number), step.hardware.device) for number in range(steps)]
    for number, batch in enumerate(batches):
        torch.cuda.set_sync_debug_mode("error" if number in (5, 11) else "default")
        step(batch, number)
        torch.cuda.set_sync_debug_mode("default")
        sums.append(step.counters["loss_sum"].item())
    assert step.counters["good_steps"] >= steps / 2
    return np.array(sums)


@pytest.mark.parametrize("name", EVERY_TASK)
def test_captured_steps_equal_plain_ones(name):
    plain, captured = (losses(name, "fp32", compile=False, capture=capture) for capture in (False, True))
    np.testing.assert_allclose(captured, plain, rtol=5e-3)


def test_compiled_and_half_precision_steps_stay_close():
    plain = losses("point2vec", "fp32", steps=6, compile=False, capture=False)
    np.testing.assert_allclose(losses("point2vec", None, steps=6)[0], plain[0], rtol=0.1)
    assert losses("point2vec", "fp16", compile=False)[-1] > 0


def test_random_numbers_and_freeing_memory_work_after_a_broken_capture():
    recorder = Recorder()
    with pytest.raises(RuntimeError, match=r"not permitted|captur"), recorder.on_own_stream():
        recorder.record(lambda: torch.rand(1, device="cuda").item())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert 0 <= torch.rand(1, device="cuda").item() < 1
    torch.empty(2**30, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**32


def test_a_run_moves_between_card_and_cpu(shapes):
    command = ["finetune", "--task", "classification", "--scratch", "--data", shapes, *TOY, "--epochs", 3]
    assert "slower" not in p2v(*command, "--set", "machine.compile=false", "--out", "run").stderr
    clouds = [cloud(number=number) for number in range(8)] * 80
    on_card, on_cpu = (library.load("run", device).predict(clouds) for device in ("cuda", "cpu"))
    np.testing.assert_allclose([a.probability for a in on_card], [a.probability for a in on_cpu], atol=1e-3)


def test_a_model_outlives_another_that_was_captured(trained):
    clouds = [cloud(number=number, points=100 + 37 * number) for number in range(7)]
    first, second = (library.load(trained / "classifier", "cuda") for _ in range(2))
    expected = [answer.probability for answer in first.predict(clouds)]
    for model in [first, second] * 5:
        model.predict(clouds)
    del first
    gc.collect()
    torch.cuda.empty_cache()
    np.testing.assert_allclose([answer.probability for answer in second.predict(clouds)], expected, atol=1e-5)


def test_a_batch_too_large_for_the_card_goes_in_passes():
    settings = recipe.load("point2vec").settings().replace({"machine.compile": False, "machine.capture": False})
    step = Step(tasks.build(settings, TOY_SCHEMA), Hardware.choose("cuda"), 1)
    torch.cuda.set_per_process_memory_fraction(min(1, 3e9 / torch.cuda.mem_get_info()[1]))
    try:
        step(to_device(toy_batch(512, 1024), step.hardware.device), 0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert step.micro_batch < 512 and step.counters["good_steps"] + step.counters["skipped"] == 1
