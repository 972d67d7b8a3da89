"""Lens distortion: its fit from the target, and every use of a distorted geometry."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.targets import compute_registration_error, render_target

from raspireader_pad.distortion import Distortion
from raspireader_pad.imaging.preprocessing import preprocess_presentation
from raspireader_pad.imaging.segmentation import find_region_centre
from raspireader_pad.imaging.specs import ViewSpec
from raspireader_pad.imaging.transforms import build_pixel_grid, convert_to_grey, rectify_view
from raspireader_pad.profile import CameraSettings, compute_centre, reference_profile
from raspireader_pad.readers.configuration import read_profile, write_profile
from raspireader_pad.readers.contact import ContactTracker
from raspireader_pad.scoring.reader_identity import is_same_setup
from raspireader_pad.setup.geometry import measure_geometry
from raspireader_pad.simulation import simulate, touch

PINHOLE = reference_profile(500)


def add_distortion(profile, k1=-0.1, k2=0.0, offset=(0, 0)):
    """With `k1` alone, the frame's corners move by that fraction of their distance from the centre."""
    views = {}
    for view, geometry in profile.views.items():
        centre = tuple(np.add(compute_centre(geometry.size), offset).tolist())
        distortion = Distortion(centre=centre, radius_px=float(np.hypot(*geometry.size)) / 2, k1=k1, k2=k2)
        views[view] = replace(geometry, distortion=distortion)
    return replace(profile, views=views)


def measure_view(profile, view):
    return measure_geometry({view: render_target(profile, view)}, profile.platen_size).views[view]


def preprocess_finger(profile):
    sizes = {view: geometry.size for view, geometry in profile.views.items()}
    inputs = {
        view: ViewSpec(colour=True, ppi=500, ppi_estimated=False, min_size=size, max_size=size)
        for view, size in sizes.items()
    }
    return preprocess_presentation(simulate(5, subject=1, profile=profile), inputs, profile)


@pytest.mark.parametrize(
    ("view", "options"),
    [
        ("ftir", {}),
        ("direct", {}),
        ("ftir", {"k1": -0.2, "k2": 0.05, "offset": (25, -30)}),
        ("direct", {"k1": 0.05}),
    ],
)
def test_distortion_is_recovered_within_one_pixel(view, options):
    true_profile = add_distortion(PINHOLE, **options)
    fit = measure_view(true_profile, view)
    assert compute_registration_error(true_profile, replace(PINHOLE, views={view: fit.geometry}), view) < 1
    assert fit.residual_px < 0.3
    assert compute_registration_error(true_profile, PINHOLE, view) > 3


def test_pinhole_camera_gets_no_distortion():
    assert [measure_view(PINHOLE, view).geometry.distortion for view in PINHOLE.views] == [None, None]


@given(st.floats(-1, 1), st.floats(-1, 1))
def test_distortion_is_invertible_even_where_its_polynomial_is_not(k1, k2):
    distortion = Distortion(centre=(100, 80), radius_px=128, k1=k1, k2=k2)
    points = build_pixel_grid((9, 9)) * 50 - 100
    assert distortion.undistort_points(distortion.distort_points(points)) == pytest.approx(points, abs=1e-4)


@pytest.mark.parametrize(("ppi", "origin"), [(250, (0, 0)), (1000, (7, -5))])
def test_rectification_interpolates_once_at_the_distorted_positions(ppi, origin):
    geometry = add_distortion(PINHOLE).views["ftir"]
    frame = render_target(PINHOLE, "ftir")
    rectified = rectify_view(frame, geometry, ppi, (280, 260), origin).image
    platen_points = (build_pixel_grid(rectified.shape[1::-1]) + 0.5) * 500 / ppi - 0.5 + origin
    table = geometry.map_to_frame(platen_points).astype(np.float32)
    assert cv2.absdiff(rectified, cv2.remap(frame, table, None, cv2.INTER_LINEAR)).max() <= 4


def test_distorted_reader_gives_the_same_print_and_maps_its_region():
    profile = add_distortion(PINHOLE, -0.25, offset=(130, 150))
    expected, actual = preprocess_finger(PINHOLE), preprocess_finger(profile)
    assert np.corrcoef(expected.processed_image.ravel(), actual.processed_image.ravel())[0, 1] > 0.95
    frame_centre = find_region_centre(simulate(5, subject=1, profile=profile).views["direct"], 500)
    assert profile.views["direct"].map_to_frame(actual.region_centre) == pytest.approx(frame_centre, abs=0.01)


def test_contact_tracking_removes_the_distortion():
    expected, actual = (
        ContactTracker(profile).measure_frame(
            convert_to_grey(touch(5, subject=1).photograph("ftir", profile, 0))
        )
        for profile in (PINHOLE, add_distortion(PINHOLE, -0.25))
    )
    assert np.corrcoef(expected.image.ravel(), actual.image.ravel())[0, 1] > 0.95


def test_same_setup_compares_distortion_and_ignores_the_pcie_prefix():
    def add_camera(profile, prefix):
        return replace(
            profile, cameras={"ftir": CameraSettings(id=f"/base/axi/{prefix}/rp1/i2c@88000/imx219@10")}
        )

    distorted = add_distortion(PINHOLE, -0.25)
    assert is_same_setup(add_camera(distorted, "pcie@120000"), add_camera(distorted, "pcie@1000120000"))
    assert not is_same_setup(PINHOLE, distorted)


def test_distortion_survives_the_profile_file(tmp_path):
    write_profile(tmp_path / "profile.toml", add_distortion(PINHOLE))
    assert read_profile(tmp_path / "profile.toml") == add_distortion(PINHOLE)
