"""The fast forms against the plain ones, and the properties that define the method."""

import copy

import oracle
import pytest
import torch
from helpers import TOY_SCHEMA, toy_batch, toy_settings

from p2v import hardware, recipe, tasks
from p2v.data.views import training_view
from p2v.geometry.points import take
from p2v.models import linear, tokenizer
from p2v.models.backbone import Backbone
from p2v.models.transformer import draw_survivors
from p2v.tasks.health import describe, linear_probe, spread_and_rank
from p2v.tasks.point_mae import chamfer
from p2v.tasks.pretext import masking_order
from p2v.tasks.segmentation import shape_iou


def exact_task(name, **changes):
    task = tasks.build(toy_settings(name, model__drop_path=0, model__attention_dropout=0, **changes), TOY_SCHEMA)
    torch.manual_seed(0)
    for weight in task.parameters():  # negative BatchNorm scales, and a teacher unlike the student
        weight.data += torch.randn_like(weight) * (1 if weight.ndim == 1 else 0.1)
    return task.double()


def assert_same_training(fast, plain):
    for (name, ours), theirs in zip(fast.named_parameters(), plain.parameters()):
        assert (ours.grad is None) == (theirs.grad is None), name
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-9, rtol=1e-7)
    torch.testing.assert_close(list(fast.buffers()), list(plain.buffers()))


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("name", ["point2vec", "data2vec-pc", "table5/decoder"])
def test_pretraining_equals_the_layer_by_layer_form(name, on_host, monkeypatch):
    monkeypatch.setattr(tokenizer, "PIECE_VALUES", 8 * 32 * 5)  # uneven pieces
    monkeypatch.setattr(hardware, "HOST_DEVICES", ("cpu",) * on_host)
    fast, points = exact_task(name), toy_batch()["points"].double()
    plain, centers = copy.deepcopy(fast), fast.backbone.centers(points)
    mask = torch.rand(8, 8).argsort(1) < 5
    loss = fast.loss_at(points, take(centers, mask.int().argsort(dim=1)))
    expected = oracle.point2vec_loss(plain, points, centers, mask)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    assert_same_training(fast, plain)


def test_several_masks_average_the_loss_of_each(monkeypatch):
    fast, points = exact_task("point2vec", mask__count=3), toy_batch()["points"].double()
    plain, centers = copy.deepcopy(fast), fast.backbone.centers(points)
    orders = torch.rand(8, 3, 8).argsort(2)
    monkeypatch.setattr("p2v.tasks.point2vec.masking_order", lambda *_: orders.flatten(0, 1))
    masks = orders.argsort(2) >= fast.visible
    expected = sum(oracle.point2vec_loss(plain, points, centers, mask) for mask in masks.unbind(1)) / 3
    torch.testing.assert_close(fast.loss_at(points, centers), expected)


def test_tokenizer_evaluates_like_the_plain_form():
    net, patches = exact_task("point2vec").backbone.tokenizer, torch.randn(3, 8, 8, 3).double()
    net(patches)
    torch.testing.assert_close(net.eval()(patches), oracle.tokenizer(net, patches))


def test_part_head_equals_the_plain_form():
    fast = exact_task("shapenetpart", head__dropout=0).head
    plain, points = copy.deepcopy(fast), torch.randn(3, 40, 3).double()
    inputs = torch.randn(3, 8, 16).double(), points[:, :8], points, torch.eye(3).double()
    logits, expected = fast(*inputs), oracle.part_logits(plain, *inputs)
    (logits.sin().sum() + expected.sin().sum()).backward()
    torch.testing.assert_close(logits, expected)
    assert_same_training(fast, plain)


@pytest.mark.parametrize(("name", "leaks"), [("point2vec", False), ("data2vec-pc", True), ("table5/decoder", True)])
def test_masked_centers_reach_the_student_only_in_data2vec(name, leaks):
    task, points, outputs = exact_task(name).eval(), toy_batch()["points"].double(), []
    task.backbone.encoder.register_forward_hook(lambda module, inputs, output: outputs.append(output[:, :3]))
    centers = task.backbone.centers(points)
    task.loss_at(points, centers)
    centers[:, -1] += 0.5
    task.loss_at(points, centers)
    assert torch.equal(*outputs) != leaks


def test_masked_patches_do_not_see_each_other_in_the_light_decoder():
    task = exact_task("point2vec", decoder__attends_to="visible")
    visible, positions = torch.randn(2, 3, 16).double(), torch.randn(2, 8, 16).double()
    torch.testing.assert_close(task.predict(visible, positions)[:, :2], task.predict(visible, positions[:, :5]))


def test_paper_sizes():
    settings = recipe.load("point2vec")
    assert round(sum(weight.numel() for weight in Backbone(settings.model).parameters()) / 1e4) == 2184
    assert settings.masked_patches == 41


@pytest.mark.parametrize("batch", [2, 5, 32])
def test_drop_path_keeps_its_rate_and_mean_at_any_batch_size(batch):
    torch.manual_seed(0)
    scales = torch.zeros(3000, batch)
    for row in scales:
        rows, scale = draw_survivors(torch.zeros(batch, 1, 384), 0.23)
        row[slice(None) if rows is None else rows] = scale.flatten()
    assert ((scales == 0).float().mean(0) - 0.23).abs().max() < 0.035
    assert scales.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_masks_are_drawn_per_cloud_and_blocks_are_contiguous(seed):
    torch.manual_seed(seed)
    centers = torch.randn(1, 30, 3).expand(6, -1, -1)
    for strategy in ("random", "block"):
        order = masking_order(centers, strategy)
        assert torch.equal(order.sort().values, torch.arange(30).expand(6, -1))
        assert len(order.unique(dim=0)) > 1
    ordered = take(centers, order)
    assert ((ordered - ordered[:, -1:]).norm(dim=2).diff() <= 0).all()


def test_teacher_follows_the_student_on_schedule():
    task = exact_task("point2vec")
    assert [task.tau(epoch) for epoch in (0, 100, 200, 799)] == pytest.approx([0.9998, 0.999895, 0.99999, 0.99999])
    expected = 0.9998 * task.teacher.norm.weight + 0.0002 * task.backbone.encoder.norm.weight
    task.train().after_step(0)
    torch.testing.assert_close(task.teacher.norm.weight, expected)
    assert not task.teacher.training


def test_augmentation_is_per_cloud_and_turns_about_y():
    settings = toy_settings("point2vec", augment__scale_min=1, augment__scale_max=1)
    batch = {"points": torch.randn(1, 64, 3).expand(4, -1, -1)}
    points = training_view(batch, settings.data, settings.augment)["points"]
    torch.testing.assert_close(points[0, :, 1], points[1, :, 1])
    torch.testing.assert_close(points.norm(dim=2).amax(1), torch.ones(4))
    assert not torch.allclose(points[0], points[1])


def test_random_sampling_keeps_labels_with_points_and_skips_padding():
    settings, batch = toy_settings("shapenetpart"), toy_batch(points=100)
    batch |= {"parts": torch.arange(100).expand(8, -1), "count": torch.full((8,), 70)}
    batch["points"][..., 0] = batch["parts"]
    view = training_view(batch, settings.data, settings.augment)
    assert view["parts"].max() < 70
    assert torch.equal(view["points"][..., 0].argsort(), view["parts"].argsort())


def test_chamfer_distance():
    first, second = torch.tensor([[0.0, 0, 0], [1, 0, 0]]), torch.tensor([[0.0, 0, 0], [3, 0, 0]])
    assert chamfer(first, second) == pytest.approx(0.5 + 2)


@pytest.mark.parametrize("seed", range(5))
def test_iou_against_sets(seed):
    torch.manual_seed(seed)
    predicted, true, counted = torch.randint(3, (1, 20)), torch.randint(3, (1, 20)), torch.rand(1, 20) < 0.7
    scores = []
    for part in (0, 1, 2, 4):  # part 4 is absent from both
        ours, theirs = (set(((labels == part) & counted).nonzero()[:, 1].tolist()) for labels in (predicted, true))
        scores.append(len(ours & theirs) / len(ours | theirs) if ours | theirs else 1)
    allowed = torch.tensor([[True, True, True, False, True]])
    assert shape_iou(predicted, true, counted, allowed).item() == pytest.approx(sum(scores) / 4)


def test_health_tells_a_collapse():
    for tokens, verdict in (
        (torch.randn(50, 8, 16), "healthy"),
        (torch.randn(16).expand(50, 8, 16), "collapsed"),
    ):
        assert describe(dict(zip(("target_spread", "target_rank"), spread_and_rank(tokens)))).startswith(verdict)


def test_probe_separates_what_is_separable_in_any_units():
    labels = torch.arange(300) % 3
    features = (torch.eye(8)[labels] * 8 + torch.randn(300, 8)) * torch.logspace(-3, 3, 8) + 5
    assert torch.equal(linear_probe(features[:200], labels[:200], features[200:]), labels[200:])


@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_as_a_convolution_has_the_same_outputs_and_gradients(monkeypatch, bias):
    monkeypatch.setattr(linear, "CONVOLUTION_IS_FASTER", True)
    layer, x = linear.Linear(128, 96, bias=bias), torch.randn(32, 70, 128, requires_grad=True)
    weights, upstream = [x, *layer.parameters()], torch.randn(32, 64, 96)
    plain = torch.nn.functional.linear(x[:, 6:], layer.weight, layer.bias)
    monkeypatch.delattr(torch.nn.functional, "linear")  # so that only the convolution can answer
    fast = layer(x[:, 6:])
    results = [(y, *torch.autograd.grad(y, weights, upstream)) for y in (fast, plain)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
