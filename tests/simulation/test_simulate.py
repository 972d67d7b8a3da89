from functools import cache
from itertools import combinations

import cv2
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raspireader_pad.errors import ConfigError
from raspireader_pad.imaging.segmentation import find_region_centre
from raspireader_pad.profile import Profile, ViewGeometry, compute_centre, reference_profile
from raspireader_pad.simulation import MATERIALS, SITES, simulate
from raspireader_pad.simulation.cameras import photograph
from raspireader_pad.simulation.fields import PX_PER_MM
from raspireader_pad.simulation.fingers import make_finger

PROFILE_500_PPI = reference_profile(500)
TRANSPARENT_MATERIALS = ("dragonskin", "ecoflex", "body_latex")


def rectify_view(presentation, view="ftir"):
    profile = presentation.meta.profile
    grey = cv2.cvtColor(presentation.views[view], cv2.COLOR_BGR2GRAY)
    return cv2.warpPerspective(grey, profile.views[view].matrix, profile.platen_size)


def filter_ridge_band(grey):
    grey = grey.astype(np.float32)
    return cv2.GaussianBlur(grey, (0, 0), 1.2) - cv2.GaussianBlur(grey, (0, 0), 3)


def compute_ridge_correlation(first, second):
    interiors = [filter_ridge_band(image)[70:-70, 70:-70].ravel() for image in (first, second)]
    return np.corrcoef(*interiors)[0, 1]


def test_default_uses_the_reference_profile_and_is_marked_simulated():
    presentation = simulate(3, subject=4, finger=1, material="gelatin")
    assert {view: image.shape for view, image in presentation.views.items()} == {
        "direct": (1944, 1290, 3),
        "ftir": (1944, 1450, 3),
    }
    assert all(image.dtype == np.uint8 for image in presentation.views.values())
    meta = presentation.meta
    assert (meta.label, meta.material, meta.ppi, meta.simulated) == ("spoof", "gelatin", 1900, True)
    assert (meta.subject, meta.finger, meta.site) == ("s3-004", "s3-004-f1", SITES[1].name)
    assert meta.profile == reference_profile()


@pytest.mark.parametrize("ppi", [500, 1900])
def test_same_seed_gives_same_pixels_for_any_thread_count(ppi):
    original_thread_count, renders = cv2.getNumThreads(), []
    try:
        for thread_count in (1, 5):
            cv2.setNumThreads(thread_count)
            make_finger.cache_clear()
            renders.append(simulate(1, subject=0, material="woodglue", profile=reference_profile(ppi)).views)
    finally:
        cv2.setNumThreads(original_thread_count)
    assert all(np.array_equal(renders[0][view], renders[1][view]) for view in ("direct", "ftir"))


def test_different_seeds_give_different_subjects():
    first, second = (simulate(seed, subject=0, profile=PROFILE_500_PPI) for seed in (1, 2))
    assert first.meta.subject != second.meta.subject
    assert abs(compute_ridge_correlation(rectify_view(first), rectify_view(second))) < 0.3


@pytest.mark.parametrize("ppi", [300, 1000, 1900])
def test_both_views_show_the_same_ridges_at_any_resolution(ppi):
    expected = rectify_view(simulate(1, subject=1, profile=PROFILE_500_PPI))
    presentation = simulate(1, subject=1, profile=reference_profile(ppi))
    assert compute_ridge_correlation(rectify_view(presentation), expected) > 0.95
    assert compute_ridge_correlation(rectify_view(presentation, "direct"), expected) > 0.7


@settings(max_examples=12)
@given(
    angle=st.floats(-180, 180),
    zoom=st.floats(0.8, 1.6),
    tilt=st.floats(-4e-4, 4e-4),
    mirror=st.sampled_from([1, -1]),
    size=st.tuples(st.integers(420, 520), st.integers(420, 520)),
)
def test_rendering_applies_any_homography(angle, zoom, tilt, mirror, size):
    to_frame = np.vstack([cv2.getRotationMatrix2D((0, 0), angle, zoom), [tilt, -tilt, 1]]) * [mirror, 1, 1]
    to_origin, from_origin = np.eye(3), np.eye(3)
    to_origin[:2, 2] = np.negative(compute_centre(PROFILE_500_PPI.platen_size))
    from_origin[:2, 2] = compute_centre(size)
    geometry = ViewGeometry.from_matrix(size, np.linalg.inv(from_origin @ to_frame @ to_origin))
    profile = Profile(
        name="one camera", ppi=700, platen_size=PROFILE_500_PPI.platen_size, views={"ftir": geometry}
    )
    presentation = simulate(1, subject=1, profile=profile)
    assert list(presentation.views) == ["ftir"]
    expected = rectify_view(simulate(1, subject=1, profile=PROFILE_500_PPI))
    assert compute_ridge_correlation(rectify_view(presentation), expected) > 0.95


def test_measured_ridge_period_matches_period_mm():
    for subject in range(6):
        finger = make_finger(1, subject, 0)
        pad = finger.ridges[138:650, 98:610]
        power = np.abs(np.fft.fft2((pad - pad.mean()) * cv2.createHanningWindow((512, 512), cv2.CV_32F))) ** 2
        cycles_per_mm = np.hypot(*np.meshgrid(*[np.fft.fftfreq(512, 1 / PX_PER_MM)] * 2))
        band = (cycles_per_mm > 1.2) & (cycles_per_mm < 3.5)
        period_mm = 1 / np.average(cycles_per_mm[band], weights=power[band])
        assert period_mm == pytest.approx(finger.period_mm, rel=0.05)


def test_bozorth3_matches_a_finger_to_its_impressions_and_spoofs():
    nbis = pytest.importorskip("nbis")
    extractor = nbis.new_nbis_extractor(
        nbis.NbisExtractorSettings(
            min_quality=0.0, get_center=False, check_fingerprint=False, compute_nfiq2=False, ppi=500
        )
    )

    def extract_template(**options):
        grey = rectify_view(simulate(2, profile=PROFILE_500_PPI, **options))
        processed = 255 - cv2.normalize(grey, None, 0, 255, cv2.NORM_MINMAX)
        return extractor.extract_minutiae(cv2.imencode(".png", processed)[1].tobytes())

    fingers = [{"subject": subject, "finger": finger} for subject in range(4) for finger in range(2)]
    templates = [extract_template(**finger) for finger in fingers]
    max_impostor_score = max(first.compare(second) for first, second in combinations(templates, 2))
    threshold = max(max_impostor_score, 40)
    assert 25 <= np.median([len(template.get()) for template in templates]) <= 45
    for finger, template in zip(fingers, templates, strict=True):
        assert template.compare(extract_template(impression=1, **finger)) > threshold
        assert template.compare(extract_template(impression=2, material="ecoflex", **finger)) > threshold


def test_empty_platen_is_dark_and_without_ridges():
    presentation = simulate(1, subject=0, profile=PROFILE_500_PPI)
    for view, frame in presentation.views.items():
        empty_frame = photograph(None, view, PROFILE_500_PPI, SITES[0], np.random.default_rng(0))
        assert empty_frame.shape == frame.shape
        assert empty_frame.mean() < frame.mean() / 2
        assert filter_ridge_band(empty_frame[..., 1]).std() < filter_ridge_band(frame[..., 1]).std() / 4


@pytest.mark.parametrize("material", MATERIALS)
def test_material_changes_only_the_finger_region(material):
    live, spoof = (
        simulate(1, subject=2, material=name, profile=PROFILE_500_PPI) for name in (None, material)
    )
    for view in live.views:
        assert np.array_equal(live.views[view][:30, :30], spoof.views[view][:30, :30])
        assert cv2.absdiff(live.views[view], spoof.views[view]).max() > 20
    assert compute_ridge_correlation(rectify_view(live), rectify_view(spoof)) > 0.85


@pytest.mark.parametrize("material", [None, *MATERIALS])
def test_region_of_interest_is_centred_on_the_contact(material):
    presentation = simulate(3, subject=2, material=material, profile=PROFILE_500_PPI)
    frame_centre = find_region_centre(presentation.views["direct"], 500)
    region_centre = PROFILE_500_PPI.views["direct"].matrix @ [*frame_centre, 1]
    rows, columns = np.nonzero(rectify_view(presentation) > 45)
    assert np.hypot(region_centre[0] - columns.mean(), region_centre[1] - rows.mean()) < 15


def compute_features(presentation):
    features = {}
    for view, frame in presentation.views.items():
        grey = rectify_view(presentation, view).astype(np.float32)
        bright_mask = cv2.blur(grey, (15, 15)) > grey.mean()
        corner = frame[:30, :30, 1].astype(np.float32)
        blue, _, red = frame.mean(axis=(0, 1))
        features |= {
            (view, "brightness"): grey.mean(),
            (view, "contrast"): grey.std(),
            (view, "peak"): np.percentile(grey, 99),
            (view, "redness"): red / blue,
            (view, "area"): bright_mask.mean(),
            (view, "row"): np.nonzero(bright_mask)[0].mean(),
            (view, "column"): np.nonzero(bright_mask)[1].mean(),
            (view, "background"): corner.mean(),
            (view, "noise"): np.diff(corner).std(),
        }
    # Pores are small local minima along the ridge crests.
    crests = cv2.cvtColor(presentation.views["ftir"], cv2.COLOR_BGR2GRAY)[150:360, 110:270]
    pore_response = cv2.morphologyEx(crests, cv2.MORPH_BLACKHAT, np.ones((3, 1), np.uint8))
    return features | {"pores": pore_response.mean() / crests.std()}


@cache
def compute_feature_aucs():
    """Return, for each feature, the probability that a live finger ranks above a transparent spoof."""
    live, spoofs = [], []
    for subject in range(45):
        live.append(compute_features(simulate(5, subject=subject, profile=PROFILE_500_PPI)))
        material = TRANSPARENT_MATERIALS[subject // 3 % 3]
        spoof = simulate(5, subject=subject, impression=1, material=material, profile=PROFILE_500_PPI)
        spoofs.append(compute_features(spoof))
    return {
        feature: np.mean(
            [live_row[feature] > spoof_row[feature] for live_row in live for spoof_row in spoofs]
        )
        for feature in live[0]
    }


def test_no_global_feature_separates_transparent_spoofs_from_live():
    assert not {
        feature: auc
        for feature, auc in compute_feature_aucs().items()
        if feature != "pores" and abs(auc - 0.5) > 0.2
    }


def test_micro_texture_separates_transparent_spoofs_from_live_at_500_ppi():
    assert compute_feature_aucs()["pores"] > 0.85


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"subject": 0, "material": "wax"}, "unknown material 'wax'"),
        ({"subject": -1}, "from 0 to"),
        ({"subject": 0, "profile": msgspec.structs.replace(PROFILE_500_PPI, views={})}, "neither"),
    ],
)
def test_invalid_arguments_are_rejected_with_the_cause(arguments, message):
    with pytest.raises(ConfigError, match=message):
        simulate(0, **arguments)
