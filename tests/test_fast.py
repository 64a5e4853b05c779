"""The rewrites against the plain modules, and what becomes of a network that someone has changed."""

import copy
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import EVERY_TASK, ROOT, TOY, cloud, exact_task, toy_batch
from torch import nn

import p2v as library
from p2v import fast, hardware
from p2v.fast import linear, tokenizer
from p2v.fast.transformer import FastBlock, draw_survivors
from p2v.models.transformer import Block


def assert_same_training(task):
    """The loss, every gradient and BatchNorm's statistics, and then the tokens in evaluation."""
    plain, twin = copy.deepcopy(task), fast.rewritten(task)
    batch, losses = toy_batch(), []
    batch["points"] = batch["points"].double()
    for network in (twin, plain):
        torch.manual_seed(0)
        losses.append(network(batch))
        losses[-1].backward()
    torch.testing.assert_close(*losses)
    gradients = ({name: weight.grad for name, weight in network.named_parameters()} for network in (task, plain))
    torch.testing.assert_close(*gradients, atol=1e-9, rtol=1e-7)
    torch.testing.assert_close(task.state_dict(), plain.state_dict())
    torch.testing.assert_close(*(network.eval().backbone(batch["points"]) for network in (twin, plain)))
    return twin


def test_the_rewrites_stand_for_todays_modules():
    """If you changed models/ on purpose, change fast/ to match and record the new fingerprints in REWRITES."""
    found = {type(module): module for module in exact_task("shapenetpart").modules()}
    recorded = {kind.__name__: fingerprint for kind, (_, fingerprint) in fast.REWRITES.items()}
    assert {kind.__name__: fast.fingerprint(found[kind]) for kind in fast.REWRITES} == recorded


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("name", [*EVERY_TASK, "table5/decoder"])
def test_both_forms_train_alike(name, on_cpu, monkeypatch):
    monkeypatch.setattr(tokenizer, "PIECE_VALUES", 8 * 32 * 5)  # uneven pieces
    monkeypatch.setattr(hardware, "CPU_DEVICES", ("cpu",) * on_cpu)
    twin = assert_same_training(exact_task(name))
    assert not {type(module) for module in twin.modules()} & fast.REWRITES.keys()


class Halved(nn.Module):
    def forward(self, x):
        return x / 2


CHANGES = {
    "backbone.tokenizer": [
        lambda net: setattr(net.tokenizer, "norm1", nn.LayerNorm(8)),
        lambda net: setattr(net.tokenizer, "norm2", nn.BatchNorm1d(32, affine=False)),
        lambda net: setattr(net.tokenizer, "relu2", nn.GELU()),
        lambda net: setattr(net.tokenizer, "mix", nn.Linear(32, 32)),
        lambda net: nn.utils.parametrize.register_parametrization(net.tokenizer.widen, "weight", Halved()),
    ],
    "backbone.tokenizer.lift": [lambda net: net.tokenizer.lift.register_forward_hook(lambda _, x, y: y.sin())],
    "backbone.encoder.blocks.2": [lambda net: setattr(net.encoder.blocks[2], "norm1", nn.RMSNorm(16))],
    "backbone.encoder": [lambda net: net.encoder.blocks.__setitem__(2, Halved())],
}


@pytest.mark.parametrize(("part", "change"), [(part, one) for part, changes in CHANGES.items() for one in changes])
def test_a_changed_part_runs_as_written_and_one_line_says_so(part, change, caplog):
    caplog.set_level(logging.INFO, "p2v")
    task = exact_task("point2vec")
    change(task.backbone)
    twin = assert_same_training(task.double())
    assert caplog.messages == [f"Changed, so run in plain form, which is slower: {part}."]
    assert type(twin.backbone.encoder.blocks[0]) is FastBlock


def test_a_frozen_batchnorm_and_another_momentum_are_followed():
    task = exact_task("modelnet40")
    task.backbone.tokenizer.norm1.eval()
    task.backbone.tokenizer.norm2.momentum = 0.5
    assert_same_training(task)
    assert not fast.changed_parts(task)


def test_an_edit_of_the_source_takes_effect_in_training(shapes):
    shutil.copytree(ROOT / "p2v", "edited/p2v")
    shutil.copytree(ROOT / "recipes", "edited/recipes")
    source = Path("edited/p2v/models/tokenizer.py")
    edited = source.read_text().replace("        grid =", "        print('my tokenizer')  # new\n        grid =")
    source.write_text(edited)
    comment_only = Path("edited/p2v/models/transformer.py")
    comment_only.write_text(comment_only.read_text().replace("# (B, heads", "# per head: (B, heads"))
    command = [sys.executable, "-m", "p2v", "pretrain", "small", "--data", shapes, *TOY, "--epochs", "1"]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": "edited"}, capture_output=True, text=True)
    assert result.stdout.count("my tokenizer") >= 5
    assert result.stderr.count("which is slower: backbone.tokenizer.\n") == 1


def test_hooks_fire_on_every_layer_of_the_backbone_and_gradients_reach_the_input(trained):
    backbone, fired = library.load(trained / "backbone").backbone, set()
    layers = {module for module in backbone.modules() if not isinstance(module, nn.ModuleList)}
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: fired.add(module))
    for size in (70, 2000):  # large clouds are sampled in rounds
        points = torch.rand(2, size, 3, requires_grad=True)
        backbone(points)[..., 0].sum().backward()
        assert points.grad.isfinite().all() and points.grad.count_nonzero() > 100
    assert fired == layers
    with pytest.raises(library.P2VError, match=r"not \(2, 3, 70\).*transpose\(1, 2\)"):
        backbone(torch.rand(2, 3, 70))


def test_a_loaded_model_follows_later_changes(trained, monkeypatch):
    model, seen = library.load(trained / "backbone"), []
    before = model.embed(cloud())
    hook = model.backbone.tokenizer.mix.register_forward_hook(lambda *_: seen.append(1))
    np.testing.assert_allclose(model.embed(cloud()), before, atol=1e-5)
    hook.remove()
    model.embed(cloud())
    assert seen == [1]
    with monkeypatch.context() as patch:
        patch.setattr(Block, "attend", lambda self, x, context: 0 * x)
        assert not np.allclose(model.embed(cloud()), before, atol=1e-3)
    model.backbone.patches = 5
    assert model.embed(cloud(), "patch").shape == (1, 5, 16)
    model.backbone.encoder.norm = nn.Threshold(1e9, 7)
    assert (model.embed(cloud()) == 7).all()


@pytest.mark.parametrize("batch", [2, 5, 32])
def test_drop_path_keeps_its_rate_and_mean_at_any_batch_size(batch):
    torch.manual_seed(0)
    scales = torch.zeros(3000, batch)
    for row in scales:
        rows, scale = draw_survivors(torch.zeros(batch, 1, 384), 0.23)
        row[slice(None) if rows is None else rows] = scale.flatten()
    assert ((scales == 0).float().mean(0) - 0.23).abs().max() < 0.035
    assert scales.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_as_a_convolution_has_the_same_outputs_and_gradients(monkeypatch, bias):
    monkeypatch.setattr(linear, "CONVOLUTION_IS_FASTER", True)
    layer, x = linear.FastLinear(128, 96, bias=bias), torch.randn(32, 70, 128, requires_grad=True)
    weights, upstream = [x, *layer.parameters()], torch.randn(32, 64, 96)
    plain = torch.nn.functional.linear(x[:, 6:], layer.weight, layer.bias)
    monkeypatch.delattr(torch.nn.functional, "linear")  # so that only the convolution can answer
    ours = layer(x[:, 6:])
    results = [(y, *torch.autograd.grad(y, weights, upstream)) for y in (ours, plain)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.skipif(not linear.FUSING_IS_FASTER, reason="needs AVX-512")
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_a_fused_layer_has_the_same_outputs_before_and_after_packing(approximate):
    layer, gelu, x = torch.nn.Linear(128, 96), torch.nn.GELU(approximate), 3 * torch.randn(32, 70, 128)[:, 6:]
    packed = {}
    for _ in range(3):
        with linear.frozen(packed):
            ours = linear.linear(x, layer.weight, layer.bias, gelu)
        torch.testing.assert_close(ours, gelu(layer(x)), atol=2e-5, rtol=0)
    assert packed[layer.weight].is_mkldnn
