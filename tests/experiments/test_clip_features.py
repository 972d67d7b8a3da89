import numpy as np

from raspireader_pad.datasets.finding import find_samples
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.descriptors import DESCRIPTORS, describe
from raspireader_pad.experiments.clip_features import build_clip_groups
from raspireader_pad.presentation import Clip, Meta, Presentation


def test_derived_descriptors_equal_those_computed_directly(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (8, 40, 40), np.uint8)
    save_presentation(Presentation({}, Meta(label="live"), press=Clip(frames, None)), tmp_path / "data/clip")
    (tmp_path / "cache").mkdir()
    names = [name for name in DESCRIPTORS if "lbp" in name]
    assert sum(bool(DESCRIPTORS[name].derivation) for name in names) == 8
    [group] = build_clip_groups(find_samples(tmp_path / "data"), names, tmp_path / "cache", [])
    for name in names:
        assert np.allclose(group.load_features(name), describe(frames, name).ravel(), atol=1e-7), name
