"""Optimisers for the two-class networks, and their learning rate schedule."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_WEIGHT_DECAY = 0.05
_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_ITERATIONS = (3.4445, -4.775, 2.0315), 4
_EPSILON = 1e-7


class FixedNormMuon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) for filters that a normalisation layer follows.

    An orthogonalised update is as large along weak directions as along strong ones, so it finds faint
    micro-texture in far fewer steps than Adam. Each weight keeps its norm, and `lr` is relative to it.
    PyTorch's and timm's versions compute in bfloat16, which most processors emulate slowly.
    """

    def __init__(self, weights: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__(weights, {"lr": learning_rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                update = _orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
                norm = weight.norm()
                weight -= update.reshape(weight.shape) * (norm * group["lr"] / math.sqrt(min(update.shape)))
                weight *= norm / weight.norm().clamp(min=_EPSILON)


def create_optimizers(
    network: nn.Module, learning_rate: float, filter_learning_rate: float | None
) -> list[torch.optim.Optimizer]:
    """Return AdamW and, with `filter_learning_rate`, Muon for the convolutions that have no bias."""
    filters = {
        layer.weight: None  # an ordered set
        for layer in network.modules()
        if filter_learning_rate and isinstance(layer, nn.Conv2d) and layer.bias is None
        if layer.weight.requires_grad
    }
    others = [parameter for parameter in network.parameters() if parameter not in filters]
    adam = torch.optim.AdamW(others, learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    return (
        [adam, FixedNormMuon(filters, filter_learning_rate)] if filter_learning_rate and filters else [adam]
    )


def step_optimizers(loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()


def update_learning_rate(optimizer: torch.optim.Optimizer, progress: float) -> None:
    """Apply linear warm-up, then cosine decay. `progress` is the completed fraction of training."""
    factor = min(0.05 + progress / 0.1, (1 + math.cos(math.pi * progress)) / 2)
    for group in optimizer.param_groups:
        group["lr"] = optimizer.defaults["lr"] * factor


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move every singular value close to 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:  # the smaller Gram matrix is cheaper
        return _orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + _EPSILON)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
