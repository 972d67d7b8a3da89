import copy
import math

import pytest
import torch
from torch import nn

from raspireader_pad.training.optimizers import FixedNormMuon, create_optimizers, step_optimizers


def build_network():
    return nn.Sequential(
        nn.Conv2d(2, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 8, 3, groups=8, bias=False).requires_grad_(False),
        nn.Conv2d(8, 1, 1),
    ).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(16, 2, 3, 3), (72, 16, 1, 1), (24, 88, 1, 1)])
def test_muon_keeps_the_norm_and_steps_as_far_along_weak_directions(shape):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(shape))
    initial = weight.detach().clone()
    left, _, right = torch.linalg.svd(torch.randn(shape).flatten(1), full_matrices=False)
    rank = len(right)
    weight.grad = (left * torch.logspace(0, -1.5, rank) @ right).reshape(shape)
    FixedNormMuon([weight], 0.01).step()
    assert weight.norm().item() == pytest.approx(initial.norm().item())
    steps = (left.T @ (initial - weight).flatten(1) @ right.T).diag()
    relative_steps = steps / (0.01 * initial.norm() / math.sqrt(rank))
    assert 0.5 < relative_steps.min() < relative_steps.max() < 1.5


def test_muon_leaves_a_weight_without_gradient_or_norm_finite():
    weights = [nn.Parameter(torch.ones(4, 4)), nn.Parameter(torch.zeros(4, 4))]
    weights[0].grad, weights[1].grad = torch.zeros(4, 4), torch.ones(4, 4)
    FixedNormMuon(weights, 0.01).step()
    assert torch.equal(weights[0], torch.ones(4, 4))
    assert torch.equal(weights[1], torch.zeros(4, 4))


def test_muon_takes_only_the_trainable_filters_without_bias():
    network = build_network()
    adam, muon = create_optimizers(network, 1e-3, 0.01)
    assert set(muon.param_groups[0]["params"]) == {network[0].weight}
    assert set(adam.param_groups[0]["params"]) == set(network.parameters()) - {network[0].weight}
    assert len(create_optimizers(network, 1e-3, None)) == len(create_optimizers(network[2:], 1e-3, 0.01)) == 1


def test_restored_optimizers_continue_identically():
    torch.manual_seed(0)
    network, images = build_network(), torch.randn(3, 4, 2, 8, 8)
    optimizers = create_optimizers(network, 1e-3, 0.01)
    step_optimizers(network(images[0]).square().mean(), *optimizers)
    restored_network = copy.deepcopy(network)
    restored_optimizers = create_optimizers(restored_network, 1e-3, 0.01)
    for restored, original in zip(restored_optimizers, optimizers, strict=True):
        restored.load_state_dict(copy.deepcopy(original.state_dict()))
    for batch in images[1:]:
        step_optimizers(network(batch).square().mean(), *optimizers)
        step_optimizers(restored_network(batch).square().mean(), *restored_optimizers)
    assert all(map(torch.equal, network.parameters(), restored_network.parameters()))
