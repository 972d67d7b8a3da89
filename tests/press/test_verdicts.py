import json
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from sklearn.svm import SVC

from raspireader_pad import Detector
from raspireader_pad.datasets.deduplication import compute_clip_digest
from raspireader_pad.descriptors import describe
from raspireader_pad.errors import ModelError
from raspireader_pad.evaluation.calibration_sample import compute_press_score
from raspireader_pad.evaluation.press_calibration import calibrate_press
from raspireader_pad.imaging.press import select_frame_runs
from raspireader_pad.presentation import Clip
from raspireader_pad.profile import reference_profile
from raspireader_pad.scoring.fusion import DOUBT_MARGIN, fuse_press, score_to_evidence
from raspireader_pad.scoring.model import Model
from raspireader_pad.scoring.press import PolynomialSvm, standardize_features
from raspireader_pad.simulation import simulate, touch
from raspireader_pad.training.press import fit_svm
from raspireader_pad.verdict import Reason, Result

PROFILE = reference_profile(500)


@pytest.fixture(scope="module")
def live_press():
    return simulate(3, subject=0, profile=PROFILE, press=True)


def replace_frames(presentation, frames, period_ms=50.0):
    return replace(presentation, press=Clip(np.array(frames), tuple(period_ms * np.arange(len(frames)))))


def select_frames(presentation, indices):
    clip = presentation.press
    return replace(presentation, press=Clip(clip.frames[indices], tuple(np.array(clip.times_ms)[indices])))


def test_simulated_presses_reproduce_the_papers_observations(live_press):
    clips = {
        name: touch(3, subject=0, material=name).render_clip(PROFILE).frames
        for name in ("playdoh", "woodglue")
    }
    clips["live"] = live_press.press.frames
    centre_crops = {name: frames[[0, -1], 90:180, 100:190] for name, frames in clips.items()}
    ssim_by_material = {name: describe(pair, "ssim")[0] for name, pair in centre_crops.items()}
    assert ssim_by_material["playdoh"] < 0.3 < ssim_by_material["live"] < 0.85 < ssim_by_material["woodglue"]
    for curve in ("area", "intensity"):
        assert (np.diff(describe(clips["live"][[0, 18, 39]], curve)) > 0).all()
    without_press = simulate(3, subject=0, profile=PROFILE)
    assert without_press.press is None
    assert np.array_equal(without_press.views["ftir"], live_press.views["ftir"])


def test_press_is_fused_with_stills_and_is_optional(detector, live_press):
    press_result, still_result = detector.judge(live_press), detector.judge(replace(live_press, press=None))
    assert (press_result.reason, still_result.reason) == (Reason.OK, Reason.OK)
    assert press_result.scores == still_result.scores | {"press": press_result.scores["press"]}
    assert press_result.image == still_result.image is not None
    assert press_result.threshold == still_result.threshold


def test_press_detects_a_soft_spoof_whose_stills_pass(detector, live_press):
    gelatin_clip = touch(3, subject=0, material="gelatin").render_clip(PROFILE)
    assert detector.judge(replace(live_press, press=gelatin_clip)).reason is Reason.ATTACK_DETECTED


def test_clip_without_rising_pressure_is_rejected(detector, live_press):
    frames = live_press.press.frames
    resting = frames[np.arange(40) % 4]
    landing = [np.full_like(frames[0], 243)] * 3 + [frames[0] // 2 + 122] * 2 + list(resting)
    dimming = [frame * gain for frame, gain in zip(resting, np.linspace(1, 0.6, 40), strict=True)]
    glitch = [*resting[:20], frames[-1], *resting[21:]]
    for clip in (resting, landing, np.uint8(dimming), glitch):
        result = detector.judge(replace_frames(live_press, clip))
        assert (result.reason, result.score, result.image) == (Reason.PRESS_TOO_LIGHT, None, None)
    assert not detector.judge(replace_frames(live_press, frames[::-1]))


def test_clip_of_a_different_finger_is_rejected(detector, live_press, presentations):
    original = live_press.press.frames
    live_presentations = [presentation for presentation in presentations if presentation.meta.label == "live"]
    for impostor in (presentation.press.frames for presentation in live_presentations):
        for frames in (
            impostor,
            [*original[:9], *impostor[9:]],
            [*original[:20], *impostor[20:]],
            [*impostor[:20], *original[20:]],
        ):
            # A much fainter second finger is indistinguishable from an early lift.
            assert detector.judge(replace_frames(live_press, frames)).reason in (
                Reason.FINGER_MOVED,
                Reason.PRESS_TOO_SHORT,
            )
    lifted = [*original[:21], np.full_like(original[0], 243), *original[22:]]
    assert detector.judge(replace_frames(live_press, lifted)).reason is Reason.FINGER_MOVED


def test_landing_lifting_and_a_small_shift_are_tolerated(detector, live_press):
    original, empty = live_press.press.frames, np.full_like(live_press.press.frames[0], 243)
    padded = replace_frames(live_press, [empty] * 5 + list(original) + [original[0], empty])
    assert detector.judge(padded).score == detector.judge(live_press).score
    shifted = replace_frames(live_press, [*original[:20], *np.roll(original[20:], 4, axis=2)])
    assert detector.judge(shifted).score is not None


def test_score_is_robust_to_frame_rate_and_dropped_frames(detector, live_press):
    expected_score = detector.judge(live_press).scores["press"]
    for resampled in (
        select_frames(live_press, np.arange(0, 40, 2)),
        replace_frames(live_press, np.repeat(live_press.press.frames, 3, 0), 50 / 3),
    ):
        assert detector.judge(resampled).scores["press"] == pytest.approx(expected_score, abs=0.03)
    with_gaps = select_frames(live_press, np.delete(np.arange(40), [4, 16, 17, 18, 19, 30]))
    assert detector.judge(with_gaps).reason is Reason.OK
    assert detector.judge(select_frames(live_press, np.arange(0, 40, 5))).reason is Reason.WRONG_INPUT
    for indices in ([0], [0, 1, 2, 3, 4, 5], [0, 1, 2, 20, 21, 22, 37, 38, 39]):
        assert detector.judge(select_frames(live_press, indices)).reason is Reason.PRESS_TOO_SHORT


@given(st.floats(10, 120), st.floats(-1e6, 1e6), st.sets(st.integers(1, 239), max_size=30))
def test_selected_frames_keep_the_interval_at_any_rate(rate, origin, dropped):
    times = [origin + 1000 * index / rate for index in range(240) if index not in dropped]
    runs = select_frame_runs(times, 100)
    indices = [frame for run in runs for frame in run]
    assert indices == sorted(set(indices))
    assert all(times[end] - times[start] <= 150 for run in runs for start, end in pairwise(run))
    complete_times = [origin + 1000 * index / rate for index in range(240)]
    complete_runs = select_frame_runs(complete_times, 100)
    (run,) = complete_runs if rate >= 20 else [max(complete_runs, key=len)]
    mean_interval = (complete_times[run[-1]] - complete_times[run[0]]) / max(len(run) - 1, 1)
    assert mean_interval == pytest.approx(100, rel=0.1)
    assert len(run) > 0.8 * (complete_times[-1] - origin) / 100


def test_invalid_or_empty_clip_is_rejected(detector, live_press):
    frames, times = live_press.press.frames, live_press.press.times_ms
    for clip in (
        Clip(frames[:, :90]),
        Clip(frames / 2),
        Clip(frames[:0]),
        Clip(frames, times[1:]),
        Clip(frames, times[::-1]),
    ):
        assert detector.judge(replace(live_press, press=clip)).reason is Reason.WRONG_INPUT
    assert detector.judge(replace(live_press, views={})).reason is Reason.WRONG_INPUT
    assert detector.judge(replace_frames(live_press, frames * 0 + 240)).reason is Reason.NO_FINGER


def test_model_without_a_press_member_rejects_a_press(detector, live_press, tmp_path):
    model = detector.model
    replace(model, manifest=structs.replace(model.manifest, press=None), press_svm=None).write(tmp_path / "m")
    result = Detector(tmp_path / "m").judge(live_press)
    assert (result.reason, result.score) == (Reason.WRONG_INPUT, None)
    assert "no press member" in result.detail


@given(raw_score=st.floats(-1e6, 1e6), excess=st.floats(0.001, 100))
def test_press_cannot_override_stills_above_the_doubt_margin(detector, raw_score, excess):
    manifest = detector.model.manifest
    still_evidence = np.array(score_to_evidence(manifest.threshold) + DOUBT_MARGIN + excess)
    assert fuse_press(manifest.press, manifest.threshold, raw_score, still_evidence) >= manifest.threshold


def test_only_still_scores_near_the_threshold_are_doubtful(detector):
    threshold = detector.model.manifest.threshold
    for score, expected in (
        (None, False),
        (0.05, False),
        (threshold - 0.01, True),
        (threshold + 0.01, True),
        (0.99, False),
    ):
        assert detector.doubtful(Result(reason=Reason.OK, score=score)) is expected
    assert not detector.doubtful(Result(reason=Reason.OK, score=threshold, scores={"press": 0.5}))


def test_stored_svm_matches_scikit_learn():
    features = np.random.default_rng(0).random((90, 20))
    is_spoof = features[:60, 0] + features[:60, 1] > 0.8
    svm = PolynomialSvm.decode(fit_svm(features[:60], is_spoof).encode())
    standardized = standardize_features(features, svm.mean, svm.scale)
    reference = SVC(kernel="poly", degree=2, gamma="auto", coef0=1, class_weight="balanced")
    expected = reference.fit(standardized[:60], is_spoof).decision_function(standardized[60:])
    assert np.allclose(svm.compute_decision(features[60:]), expected, atol=1e-3)


def test_scoring_a_press_imports_no_training_library(press_model, press_dataset):
    script = (
        "import sys; from raspireader_pad import Detector, load_presentation;"
        "assert 'press' in Detector(sys.argv[1]).judge(load_presentation(sys.argv[2])).scores;"
        "assert not {'sklearn', 'scipy', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, press_model, min(press_dataset.glob("live/*"))], check=True)


def test_modified_press_member_fails_to_load(detector, tmp_path):
    model = detector.model
    replace(model, press_svm=replace(model.press_svm, mean=model.press_svm.mean[::-1])).write(tmp_path / "m")
    with pytest.raises(ModelError, match="press fails its test vector"):
        Detector(tmp_path / "m")
    (tmp_path / "m/press.npz").write_bytes(model.press_svm.encode())
    with pytest.raises(ModelError, match="checksum"):
        Model.read(tmp_path / "m")


def test_model_inspect_reports_the_press_members_error_rates(cli, press_model, detector, presentations):
    manifest = json.loads(cli("model", "inspect", press_model, "--json").stdout)
    press = manifest["members"][-1]
    assert (press["name"], press["bpcer"]["count"]) == ("press", 20)
    assert press["apcer"]["count"] in (1, 2)  # the worst material's share of 20 spoofs
    assert 0 < press["teer"] < 0.35  # the in-sample error rate would be 0
    assert "With press" in cli("model", "inspect", press_model).stdout
    assert compute_clip_digest(presentations[0].press) in detector.model.training_digests


def test_recalibration_updates_the_threshold_and_clears_unmeasured_rates(detector, live_press):
    manifest, trials = detector.model.manifest, detector.model.held_out
    assert compute_press_score(detector, live_press).checks_passed
    resting = replace_frames(live_press, live_press.press.frames[np.arange(40) % 4])
    assert not compute_press_score(detector, resting).checks_passed
    assert calibrate_press(manifest, trials) == manifest
    assert (
        calibrate_press(structs.replace(manifest, target_bpcer=0.2), trials).press.evidence_threshold
        < manifest.press.evidence_threshold
    )
    assert calibrate_press(manifest, [trial for trial in trials if not trial.material]).press.apcer is None
    unmeasured = calibrate_press(manifest, [structs.replace(trial, press=None) for trial in trials]).press
    assert (unmeasured.bpcer, unmeasured.apcer) == (None, None)
    assert unmeasured.evidence_threshold == manifest.press.evidence_threshold
