"""The properties that define the method."""

import pytest
import torch
from helpers import TOY_SCHEMA, exact_task, toy_batch, toy_settings

from p2v import recipe
from p2v.data.views import view
from p2v.geometry.points import take
from p2v.models.backbone import Backbone
from p2v.tasks.health import describe, linear_probe, spread_and_rank
from p2v.tasks.point_mae import chamfer
from p2v.tasks.pretext import masking_order
from p2v.tasks.segmentation import overlaps, shape_iou


def test_several_masks_average_the_loss_of_each(monkeypatch):
    several, one = (exact_task("point2vec", mask__count=count) for count in (3, 1))
    points, orders = toy_batch()["points"].double(), torch.rand(8, 3, 8).argsort(2)
    centers = one.backbone.centers(points)
    monkeypatch.setattr("p2v.tasks.point2vec.masking_order", lambda *_: orders.flatten(0, 1))
    expected = sum(one.loss_at(points, take(centers, order)) for order in orders.unbind(1)) / 3
    torch.testing.assert_close(several.loss_at(points, centers), expected)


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
    settings = recipe.load("point2vec").settings()
    assert round(sum(weight.numel() for weight in Backbone(settings.model).parameters()) / 1e4) == 2184
    assert settings.masked_patches == 41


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
    points = view(batch, settings.data, TOY_SCHEMA, settings.augment)["points"]
    torch.testing.assert_close(points[0, :, 1], points[1, :, 1])
    torch.testing.assert_close(points.norm(dim=2).amax(1), torch.ones(4))
    assert not torch.allclose(points[0], points[1])


def test_random_sampling_keeps_labels_with_points_and_skips_padding():
    settings, batch = toy_settings("shapenetpart"), toy_batch(points=100)
    batch |= {"parts": torch.arange(100).expand(8, -1), "count": torch.full((8,), 70)}
    batch["points"][..., 0] = batch["parts"]
    seen = view(batch, settings.data, TOY_SCHEMA, settings.augment)
    assert seen["parts"].max() < 70
    assert torch.equal(seen["points"][..., 0].argsort(), seen["parts"].argsort())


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
    counts = overlaps(predicted, true, counted, allowed.shape[1]).numpy()
    assert shape_iou(counts, allowed.numpy()).item() == pytest.approx(sum(scores) / 4)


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
