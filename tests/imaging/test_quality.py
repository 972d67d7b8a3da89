"""The quality checks reject degraded presentations, including stored ones, and accept intact ones."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.degradations import add_ambient_light, add_motion_blur, erase_half, reduce_contrast

from raspireader_pad import Detector, load_presentation
from raspireader_pad.imaging.preprocessing import preprocess_presentation
from raspireader_pad.imaging.specs import ViewSpec
from raspireader_pad.profile import reference_profile
from raspireader_pad.simulation import MATERIALS, SITES, simulate
from raspireader_pad.simulation.cameras import photograph

PROFILE = reference_profile(500)


def simulate_finger(subject, **options):
    return simulate(7, subject=subject, profile=PROFILE, **options)


def render_empty_direct_view():
    return photograph(None, "direct", PROFILE, SITES[1], np.random.default_rng(0))


@pytest.fixture(scope="module")
def detector(model_dir):
    return Detector(model_dir)


DEGRADATIONS = {
    "left half": ("ftir", erase_half, "partial_finger"),
    "upper half": ("ftir", lambda image: erase_half(image, 3), "partial_finger"),
    "motion blur": ("ftir", lambda image: add_motion_blur(image, 30), "smeared_finger"),
    "different finger": ("direct", lambda image: simulate_finger(9).views["direct"], "finger_moved"),
    "shifted 1.5 mm": ("direct", lambda image: np.roll(image, 30, axis=1), "finger_moved"),
    "latent print": ("direct", lambda image: render_empty_direct_view(), "no_finger"),
    "faint residue": ("ftir", lambda image: reduce_contrast(image, 0.12), "no_finger"),
    "overexposed ftir": ("ftir", lambda image: add_ambient_light(image, 100), "too_bright"),
    "overexposed direct": ("direct", lambda image: add_ambient_light(image, 180), "too_bright"),
}


@pytest.mark.parametrize("subject", [0, 1])
@pytest.mark.parametrize(("view", "degrade_image", "reason"), DEGRADATIONS.values(), ids=DEGRADATIONS)
def test_degraded_presentation_is_rejected_without_a_score(detector, subject, view, degrade_image, reason):
    intact = simulate_finger(subject)
    result = detector.judge(replace(intact, views=intact.views | {view: degrade_image(intact.views[view])}))
    assert (result.verdict, result.reason, result.score, result.image) == ("retry", reason, None, None)


def test_live_fingers_and_all_spoof_materials_are_scored(detector):
    live = [simulate_finger(subject, impression=index) for subject in range(4) for index in range(3)]
    spoofs = [
        simulate_finger(index % 4, impression=index, material=material)
        for index, material in enumerate(MATERIALS)
    ]
    reasons = {detector.judge(presentation).reason for presentation in live + spoofs}
    assert reasons == {"ok", "attack_detected"}


def test_original_software_directory_need_not_match_the_estimated_homography(tmp_path):
    views = simulate(7, subject=0).views
    cv2.imwrite(str(tmp_path / "color.png"), np.roll(views["direct"], (260, -120), axis=(0, 1)))
    cv2.imwrite(str(tmp_path / "ftir.png"), views["ftir"])
    spec = ViewSpec(colour=True, ppi=1900, min_size=(1290, 1944), max_size=(1450, 1944))
    inputs = dict.fromkeys(views, spec)
    preprocessed = preprocess_presentation(load_presentation(tmp_path), inputs, reference_profile())
    assert preprocessed.rectified_views.keys() == {"direct", "ftir", "processed"}
