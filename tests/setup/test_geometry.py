import json
import re

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.reader import FakeReaderHardware
from support.targets import compute_registration_error, render_target

from raspireader_pad.errors import ConfigError, DataError, PadError
from raspireader_pad.imaging.preprocessing import preprocess_presentation
from raspireader_pad.imaging.specs import ViewSpec
from raspireader_pad.imaging.transforms import encode_png
from raspireader_pad.presentation import Meta, Presentation
from raspireader_pad.profile import (
    ViewGeometry,
    build_similarity_transform,
    compute_centre,
    reference_profile,
)
from raspireader_pad.readers.camera_reader import require_geometry
from raspireader_pad.readers.configuration import read_profile
from raspireader_pad.setup.default_profile import create_default_profile
from raspireader_pad.setup.geometry import measure_geometry
from raspireader_pad.simulation import simulate

REFERENCE_PROFILE = reference_profile(500)
PLATEN_SIZE = REFERENCE_PROFILE.platen_size


def build_profile(ppi, stretch, angle_degrees, tilt, mirrored):
    """Build a one-camera profile with `ppi` across the finger and `stretch * ppi` along it."""
    side = round(0.95 * ppi * stretch)
    cos, sin = np.cos(np.radians(angle_degrees)), np.sin(np.radians(angle_degrees))
    platen_to_frame = (
        build_similarity_transform(ppi / 500, (0, 0), compute_centre((side, side)))
        @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        @ np.array([[-1 if mirrored else 1, 0, 0], [0, stretch, 0], [tilt / 1000, 0, 1]])
        @ build_similarity_transform(1, compute_centre(PLATEN_SIZE), (0, 0))
    )
    return replace(
        REFERENCE_PROFILE,
        ppi=ppi,
        views={"ftir": ViewGeometry.from_matrix((side, side), np.linalg.inv(platen_to_frame))},
    )


def measure_profile(true_profile, **render_options):
    measurement = measure_geometry(
        {view: render_target(true_profile, view, **render_options) for view in true_profile.views},
        PLATEN_SIZE,
    )
    return replace(
        true_profile,
        ppi=measurement.ppi,
        views={view: fit.geometry for view, fit in measurement.views.items()},
    )


@settings(max_examples=20)
@given(st.floats(500, 1000), st.floats(1, 1.5), st.floats(0, 360), st.floats(-0.8, 0.8), st.booleans())
def test_known_geometry_is_recovered_within_one_pixel_and_one_percent(
    ppi, stretch, angle_degrees, tilt, mirrored
):
    true_profile = build_profile(ppi, stretch, angle_degrees, tilt, mirrored)
    fit = measure_geometry({"ftir": render_target(true_profile, "ftir")}, PLATEN_SIZE).views["ftir"]
    measured_profile = replace(true_profile, views={"ftir": fit.geometry})
    assert compute_registration_error(true_profile, measured_profile, "ftir") < 1
    assert fit.ppi == pytest.approx((ppi, ppi * stretch), rel=0.01)
    assert fit.residual_px < 0.3


def test_reference_geometry_is_recovered_from_blurred_full_size_frames():
    true_profile = reference_profile()
    measured_profile = measure_profile(true_profile, blur_sigma=4, noise_std=6)
    for view in true_profile.views:
        assert compute_registration_error(true_profile, measured_profile, view) < 1
    assert measured_profile.ppi == pytest.approx(1900, rel=0.01)


def test_partially_visible_target_is_measured():
    frame = render_target(REFERENCE_PROFILE, "ftir")
    frame[:150] = 40
    fit = measure_geometry({"ftir": frame}, PLATEN_SIZE).views["ftir"]
    measured_profile = replace(REFERENCE_PROFILE, views={"ftir": fit.geometry})
    assert compute_registration_error(REFERENCE_PROFILE, measured_profile, "ftir") < 1


def test_ruler_length_corrects_print_scale():
    frames = {"direct": render_target(REFERENCE_PROFILE, "direct", print_scale=0.94)}
    assert measure_geometry(frames, PLATEN_SIZE).ppi == pytest.approx(470, rel=0.01)
    assert measure_geometry(frames, PLATEN_SIZE, ruler_mm=94).ppi == pytest.approx(500, rel=0.01)
    with pytest.raises(ConfigError, match="actual size"):
        measure_geometry(frames, PLATEN_SIZE, ruler_mm=10)


def test_missing_target_low_coverage_and_high_residual_are_rejected():
    with pytest.raises(DataError, match="ftir view shows no target"):
        measure_geometry(
            {"ftir": simulate(0, subject=0, profile=REFERENCE_PROFILE).views["ftir"]}, PLATEN_SIZE
        )
    frame = render_target(REFERENCE_PROFILE, "direct")
    with pytest.raises(DataError, match=r"covers \d+% of the platen"):
        measure_geometry({"direct": frame}, (600, 600))
    y, x = np.indices(frame.shape[:2], np.float32)
    distorted = cv2.remap(frame, x + 2.2 * np.sin(y / 30), y, cv2.INTER_LINEAR)
    with pytest.raises(DataError, match="has an RMS residual of"):
        measure_geometry({"direct": distorted}, PLATEN_SIZE)


def test_same_finger_matches_across_placements_and_readers_in_bozorth3():
    nbis = pytest.importorskip("nbis")
    extractor = nbis.new_nbis_extractor(
        nbis.NbisExtractorSettings(
            min_quality=0.0, get_center=False, check_fingerprint=False, compute_nfiq2=False, ppi=None
        )
    )
    readers = [replace(reference_profile(800), views={"ftir": reference_profile(800).views["ftir"]})]
    readers.append(build_profile(700, 1.4, 100, 0.6, mirrored=True))
    measured_profiles = [measure_profile(true_profile) for true_profile in readers]

    def extract_template(subject, reader):
        views = simulate(5, subject=subject, impression=reader, profile=readers[reader]).views
        profile = measured_profiles[reader]
        spec = ViewSpec(
            colour=True, ppi=profile.ppi, ppi_estimated=False, min_size=PLATEN_SIZE, max_size=PLATEN_SIZE
        )
        presentation = Presentation(views, Meta(profile=profile))
        preprocessed = preprocess_presentation(presentation, {"ftir": spec}, profile)
        return extractor.extract_minutiae(encode_png(preprocessed.processed_image))

    probes, gallery = ([extract_template(subject, reader) for subject in range(6)] for reader in (0, 1))
    scores = np.array([[probe.compare(reference) for reference in gallery] for probe in probes])
    assert scores.diagonal().min() > 40  # NIST's customary match threshold
    assert scores[~np.eye(6, dtype=bool)].max() < 40


def test_target_pdf_is_a4_and_never_overwrites(in_process_cli, tmp_path):
    in_process_cli("target", tmp_path / "target.pdf")
    media_box = re.search(rb"/MediaBox \[ 0 0 ([\d.]+) ([\d.]+) \]", (tmp_path / "target.pdf").read_bytes())
    assert [float(points) / 72 * 25.4 for points in media_box.groups()] == pytest.approx([210, 297], abs=0.05)
    with pytest.raises(PadError, match="already exists"):
        in_process_cli("target", tmp_path / "target.pdf")


def test_geometry_creates_a_profile_and_preserves_it_on_failure(in_process_cli, config_file):
    path = config_file.parent / "state/profile.toml"
    with FakeReaderHardware(views=("ftir",)) as hardware:
        hardware.show_frames(ftir=render_target(REFERENCE_PROFILE, "ftir"))
        measurement = json.loads(in_process_cli("geometry", "--config", config_file, "--json").stdout)
        saved_bytes = path.read_bytes()
        hardware.lift_finger()
        with pytest.raises(DataError, match="no target"):
            in_process_cli("geometry", "--config", config_file)
        assert not hardware.lights_on
    assert path.read_bytes() == saved_bytes
    profile = read_profile(path)
    assert {view: camera.id for view, camera in profile.cameras.items()} == {
        "ftir": hardware.cameras["ftir"].id
    }
    assert profile.views["ftir"].size == profile.cameras["ftir"].frame_size
    assert measurement["views"]["ftir"]["residual_px"] < 0.3

    camera = profile.cameras["ftir"]
    require_geometry(replace(profile, cameras={"ftir": replace(camera, exposure_us=5000)}))
    framing_changes = [
        {"flip": "vertical"},
        {"window": (0, 0, 1296, 972)},
        {"sensor_size": (2592, 1944), "size": camera.frame_size},
    ]
    for change in framing_changes:
        with pytest.raises(ConfigError, match="measure it again"):
            require_geometry(replace(profile, cameras={"ftir": replace(camera, **change)}))


def test_arrangement_is_inferred_from_camera_ids():
    multiplexed_ids = [f"/base/soc/i2c0mux/i2c@1/pca@70/i2c@{port}/ov5647@36" for port in (0, 2)]
    assert create_default_profile(multiplexed_ids).arrangement == "multiplexer"
    direct_ids = [f"/base/soc/i2c0mux/i2c@{bus}/ov5647@36" for bus in (0, 1)]
    assert create_default_profile(direct_ids).arrangement == "simultaneous"
