"""Sampling and grouping in their most naive form."""

import torch


def farthest(points, count, start):
    picks, distances = [int(start)], (points[:, None] - points).square().sum(2)
    while len(picks) < count:
        gaps = distances[picks].amin(0)
        gaps[picks] = -1
        picks.append(int(gaps.argmax()))
    return picks


def patches(points, centers, size):
    nearest = torch.cdist(centers, points).topk(size, largest=False).indices
    return torch.stack([cloud[index] for cloud, index in zip(points, nearest)]) - centers[:, :, None]
