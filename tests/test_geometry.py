import oracle
import pytest
import torch

from p2v.geometry.grouping import interpolate, nearest_points, nearest_points_plain
from p2v.geometry.sampling import farthest_points, farthest_points_plain, random_start


def random_clouds(seed):
    torch.manual_seed(seed)
    points = torch.randn(int(torch.randint(1, 4, ())), int(torch.randint(20, 200, ())), 3)
    return points * torch.tensor([1, 1, seed % 3]) + 100 * (seed % 2)  # some flat, some far away


@pytest.mark.parametrize("sample", [farthest_points, farthest_points_plain])
@pytest.mark.parametrize("seed", range(12))
def test_sampling_matches_the_naive_loop(sample, seed):
    points = random_clouds(seed)
    start = random_start(points)
    assert sample(points, 16, start).tolist() == [oracle.farthest(*pair) for pair in zip(points, [16] * 3, start)]


@pytest.mark.parametrize("size, count", [(1025, 1025), (2048, 33), (3000, 1024)])
@pytest.mark.parametrize("seed", range(3))
def test_sampling_in_rounds_picks_the_same_points(size, count, seed):
    torch.manual_seed(seed)
    points = torch.randn(9, size, 3, dtype=torch.float64) ** torch.tensor([1, 1 + seed, 3])
    start = random_start(points)
    assert torch.equal(farthest_points(points, count, start), farthest_points_plain(points, count, start))


@pytest.mark.parametrize("sample", [farthest_points, farthest_points_plain])
@pytest.mark.parametrize("distinct", [10, 300])
def test_sampling_never_repeats_an_index_and_takes_repeated_points_last(sample, distinct):
    points = torch.randn(1, distinct, 3).repeat(1, 4, 1)
    picks = sample(points, 4 * distinct, torch.tensor([3]))[0]
    assert sorted(picks.tolist()) == list(range(4 * distinct))
    assert sorted((picks[:distinct] % distinct).tolist()) == list(range(distinct))


@pytest.mark.parametrize("search", [nearest_points, nearest_points_plain])
@pytest.mark.parametrize("seed", range(8))
def test_grouping_matches_sorting(search, seed):
    points = random_clouds(seed).double()
    expected = (points[:, :9, None] - points[:, None]).norm(dim=3).argsort(2)[..., :7]
    assert torch.equal(search(points[:, :9], points, 7).sort().values, expected.sort().values)


def test_interpolation_reproduces_the_centers():
    centers, features = torch.randn(2, 9, 3), torch.randn(2, 9, 5)
    torch.testing.assert_close(interpolate(features, centers, centers), features, atol=1e-4, rtol=0)
