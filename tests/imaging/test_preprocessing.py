import cv2
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.preprocessing import (
    extract_crops,
    preprocess_presentation,
    sample_contact_points,
)
from raspireader_pad.imaging.segmentation import find_region_centre
from raspireader_pad.imaging.specs import CropSpec, PressSpec, ViewSpec, build_region_crop_spec
from raspireader_pad.imaging.transforms import RectifiedView, get_image_size, rectify_view
from raspireader_pad.imaging.validation import estimate_ppi
from raspireader_pad.presentation import Meta, Presentation
from raspireader_pad.profile import ViewGeometry, reference_profile
from raspireader_pad.simulation import simulate


def build_view_specs(presentation, ppi):
    sizes = {view: tuple(sorted(get_image_size(image))) for view, image in presentation.views.items()}
    return {
        view: ViewSpec(colour=image.ndim == 3, ppi=ppi, min_size=sizes[view], max_size=sizes[view])
        for view, image in presentation.views.items()
    }


def preprocess_simulated_finger(ppi, subject=0):
    profile = reference_profile(ppi)
    presentation = simulate(3, subject=subject, profile=profile)
    return preprocess_presentation(presentation, build_view_specs(presentation, ppi), profile)


def correlate_ridges(first, second):
    bands = [
        cv2.GaussianBlur(image, (0, 0), 1) - cv2.GaussianBlur(image, (0, 0), 6)
        for image in map(np.float32, (first, second))
    ]
    return np.corrcoef(bands[0].ravel(), bands[1].ravel())[0, 1]


def render_whorl(size, centre, period):
    y, x = np.indices(size[::-1])
    radius = np.hypot(x - centre[0], y - centre[1])
    ridges = 120 + 80 * np.sin(radius * 2 * np.pi / period)
    return np.where(radius < 11 * period, ridges, 200).astype(np.uint8)


def test_processed_view_is_independent_of_camera_resolution():
    fine, coarse = preprocess_simulated_finger(1900), preprocess_simulated_finger(700)
    assert fine.processed_image.shape == coarse.processed_image.shape == (267, 290)
    assert correlate_ridges(fine.processed_image, coarse.processed_image) > 0.9
    assert np.hypot(*(fine.region_centre - coarse.region_centre)) < 8
    image, mask = fine.processed_image, fine.contact_mask
    assert image[mask].mean() < image[~mask].mean() - 40  # dark ridges


@pytest.mark.parametrize("ppi", [500, 1900])
def test_region_crops_are_aligned_across_views(ppi):
    preprocessed = preprocess_simulated_finger(ppi, subject=1)
    direct, ftir, processed = (
        preprocessed.get_crops(build_region_crop_spec(view))[0] for view in ("direct", "ftir", "processed")
    )
    assert (direct.shape, ftir.shape, processed.shape) == ((256, 256, 3), (256, 256, 3), (256, 256, 1))
    assert correlate_ridges(ftir.mean(2), processed[..., 0]) < -0.8
    assert abs(correlate_ridges(ftir.mean(2), direct.mean(2))) > 0.5


@given(st.integers(130, 270), st.integers(130, 370), st.sampled_from([1, 2, 3.8]))
def test_region_is_centred_on_the_finger(x, y, scale):
    image = render_whorl((int(400 * scale), int(500 * scale)), (x * scale, y * scale), 9 * scale)
    assert find_region_centre(image, 500 * scale) / scale == pytest.approx((x, y), abs=4)


def test_500_ppi_input_is_cropped_without_resampling():
    image = preprocess_simulated_finger(500).processed_image
    presentation = Presentation({"processed": image})
    preprocessed = preprocess_presentation(presentation, build_view_specs(presentation, 500), None)
    assert np.array_equal(preprocessed.processed_image, image)
    spec = CropSpec(view="processed", placement="contact", side=48, ppi=500, count=5)
    for crop in preprocessed.get_crops(spec):
        _, _, (x, y), _ = cv2.minMaxLoc(cv2.matchTemplate(image, crop, cv2.TM_SQDIFF))
        assert np.array_equal(image[y : y + 48, x : x + 48], crop[..., 0])


def test_higher_resolution_input_is_downsampled_to_500_ppi():
    image = preprocess_simulated_finger(500).processed_image
    presentation = Presentation({"processed": cv2.resize(image, None, fx=2, fy=2)}, Meta(ppi=1000))
    preprocessed = preprocess_presentation(presentation, build_view_specs(presentation, 1000), None)
    assert correlate_ridges(preprocessed.processed_image, image) > 0.98


@given(st.integers(40, 120), st.integers(40, 120))
def test_contact_points_are_within_the_mask(width, height):
    mask = cv2.ellipse(np.zeros((300, 300), np.uint8), (150, 150), (width, height), 20, 0, 360, 1, -1) > 0
    points = sample_contact_points(mask, 48)
    assert len(points) >= 48
    assert mask[points[:, 1].astype(int), points[:, 0].astype(int)].all()


@given(st.integers(1, 90), st.integers(1, 90), st.floats(-500, 500), st.sampled_from([300, 500, 1000]))
def test_crop_shape_is_independent_of_image_size_and_position(width, height, coordinate, ppi):
    spec = CropSpec(view="direct", placement="contact", side=32, ppi=500, count=1)
    view = RectifiedView(np.full((height, width, 3), 7, np.uint8), ppi)
    crops = extract_crops(view, np.array([[coordinate, -coordinate]]), spec)
    assert crops.shape == (1, 32, 32, 3)
    assert (crops == 7).all()


@pytest.mark.parametrize("ppi", [400, 1000, 1900])
def test_resolution_is_estimated_from_the_ridge_period(ppi):
    profile = reference_profile(ppi)
    images = [simulate(5, subject=subject, profile=profile).views["direct"] for subject in range(5)]
    assert np.median([estimate_ppi(image) for image in images]) == pytest.approx(ppi, rel=0.15)


@pytest.mark.parametrize(
    ("modify_views", "reason", "message"),
    [
        (lambda views: {"ftir": views["ftir"]}, "wrong_input", "needs these views: direct and ftir"),
        (lambda views: {"processed": views["ftir"][..., 0]}, "wrong_input", "has processed"),
        (lambda views: views | {"ftir": views["ftir"][..., 0]}, "wrong_input", "ftir view is grey"),
        (lambda views: views | {"ftir": views["ftir"][:-20]}, "wrong_input", "is for 382×512"),
        (lambda views: views | {"ftir": views["ftir"] / 255}, "wrong_input", "8-bit"),
        (
            lambda views: views | {"direct": views["direct"] * 0 + np.uint8([9, 90, 200])},
            "no_finger",
            "direct view is blank",
        ),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(modify_views, reason, message):
    profile = reference_profile(500)
    valid = simulate(3, subject=0, profile=profile)
    invalid = Presentation(modify_views(valid.views), valid.meta)
    with pytest.raises(UnscorableError, match=message) as error_info:
        preprocess_presentation(invalid, build_view_specs(valid, 500), profile)
    assert error_info.value.reason == reason


def test_different_sensor_is_detected_by_declared_resolution_or_else_by_size():
    valid = Presentation({"processed": preprocess_simulated_finger(500).processed_image})
    inputs = build_view_specs(valid, 500)
    with pytest.raises(UnscorableError, match="is at 1000 ppi"):
        preprocess_presentation(Presentation(valid.views, replace(valid.meta, ppi=1000)), inputs, None)
    padded_views = {"processed": np.pad(valid.views["processed"], 100, constant_values=255)}
    with pytest.raises(UnscorableError, match="a sensor of about 267×290"):
        preprocess_presentation(Presentation(padded_views), inputs, None)
    assert preprocess_presentation(Presentation(padded_views, Meta(ppi=500)), inputs, None).contact_mask.any()


@given(st.floats(0, 360), st.booleans())
def test_warping_in_strips_matches_a_single_warp(degrees, is_colour):
    noise = np.random.default_rng(0).integers(0, 256, (300, 320, 3), np.uint8)
    frame = cv2.blur(noise if is_colour else noise[..., 0].copy(), (3, 3))
    matrix = np.vstack([cv2.getRotationMatrix2D((150, 140), degrees, 0.9), [1e-4, 0, 1]])
    actual = rectify_view(frame, ViewGeometry.from_matrix((320, 300), matrix), 500, (290, 267)).image
    expected = cv2.warpPerspective(frame, matrix, (290, 267))
    assert cv2.absdiff(actual, expected).max() <= 8 and np.mean(actual != expected) < 0.01


@pytest.mark.parametrize(
    ("schema", "expected_keys"),
    [
        (ViewSpec, ["colour", "ppi", "ppi_estimated", "smallest", "largest"]),
        (CropSpec, ["view", "placement", "side", "ppi", "count"]),
        (PressSpec, ["size", "period_ms", "step", "usual_frames", "checks"]),
    ],
)
def test_specs_serialize_with_the_manifest_keys(schema, expected_keys):
    assert [field.encode_name for field in msgspec.structs.fields(schema)] == expected_keys
