import numpy as np
import pytest
import torch

from raspireader_pad.training.augmentation import flip_randomly, simulate_drift, vary_skin


def build_crops(channel_count):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, (64, 16, 16, channel_count), np.uint8))


@pytest.mark.parametrize("channel_count", [1, 3])
def test_augmented_crops_are_repeatable_grey_levels(channel_count):
    def augment(seed):
        rng = np.random.default_rng(seed)
        return simulate_drift(vary_skin(flip_randomly(build_crops(channel_count), rng), rng), rng)

    crops = augment(0)
    assert crops.shape == (64, 16, 16, channel_count)
    assert torch.equal(crops, crops.to(torch.uint8).float())
    assert torch.equal(crops, augment(0))
    assert not torch.equal(crops, augment(1))


def test_flips_reach_all_eight_orientations_without_resampling():
    crops = build_crops(1)[:1].expand(200, -1, -1, -1)
    flipped = flip_randomly(crops, np.random.default_rng(0))
    assert len(flipped.unique(dim=0)) == 8
    assert torch.equal(flipped.flatten(1).sort().values, crops.flatten(1).sort().values)


def test_colour_stays_with_its_label():
    crops = torch.zeros(64, 8, 8, 3, dtype=torch.uint8)
    crops[:32, ..., 0], crops[32:, ..., 2] = 200, 200
    assert torch.equal(vary_skin(crops, np.random.default_rng(0)) > 0, crops > 0)
