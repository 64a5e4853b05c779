"""Measures of whether self-supervised learning is going well. The loss is not one: its targets move."""

import torch
import torch.nn.functional as F
from torch import Tensor

COLLAPSED_SPREAD = 0.01
COLLAPSED_RANK = 3


def describe(metrics: dict[str, float]) -> str:
    names = [name for name in ("target", "token") if f"{name}_rank" in metrics]
    figures = [(name, metrics[f"{name}_spread"], metrics[f"{name}_rank"]) for name in names]
    words = [f"{name} spread {spread:.2f}, rank {rank:.0f}" for name, spread, rank in figures]
    if "probe_accuracy" in metrics:
        words.append(f"probe {metrics['probe_accuracy']:.1%}")
    collapsed = any(spread < COLLAPSED_SPREAD or rank < COLLAPSED_RANK for _, spread, rank in figures)
    return ("collapsed; lower train.learning_rate" if collapsed else "healthy") + f" ({'; '.join(words)})"


def spread_and_rank(tokens: Tensor) -> tuple[float, float]:
    """Of layer-normalised tokens: the deviation of a channel (at most 1), and the effective rank."""
    rows = tokens.flatten(0, -2).double().nan_to_num()
    covariance = torch.cov(rows.T)
    singular_values = torch.linalg.eigvalsh(covariance).clamp(min=1e-30).sqrt()
    entropy = torch.special.entr(singular_values / singular_values.sum()).sum()
    return covariance.diagonal().mean().sqrt().item(), entropy.exp().item()


def linear_probe(features: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Classes of `queries` by logistic regression on standardised features, with a unit L2 penalty."""
    mean, deviation = features.mean(0), features.std(0, correction=0) + 1e-6
    features, queries = (F.pad((rows - mean) / deviation, (0, 1), value=1.0) for rows in (features, queries))
    features, targets = features.nan_to_num(), F.one_hot(labels).T.float()
    # Solving in whitened coordinates has the same optimum and takes a tenth of the iterations.
    variances, axes = torch.linalg.eigh(features.T @ features / len(features))
    whiten = axes / (variances.clamp(min=0) + 100 / len(features)).sqrt()
    whitened, penalty = features @ whiten, whiten.square().sum(0) / len(features)
    weight = torch.zeros(len(targets), features.shape[1])
    solver = torch.optim.LBFGS([weight], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        log_probabilities = (weight @ whitened.T).log_softmax(0)
        weight.grad = (log_probabilities.exp() - targets) @ whitened / len(features) + penalty * weight
        return (penalty * weight.square()).sum() / 2 - (log_probabilities * targets).sum() / len(features)

    solver.step(objective)
    return (queries @ whiten @ weight.T).argmax(1)
