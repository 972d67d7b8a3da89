"""Calibration on synthetic scores of four correlated members."""

import dataclasses
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from raspireader_pad.errors import DataError, ModelError
from raspireader_pad.evaluation.calibration import calibrate_stills
from raspireader_pad.evaluation.calibration_sample import ScoredSample
from raspireader_pad.evaluation.recalibration import recalibrate_from_scores
from raspireader_pad.profile import NO_PROCESSING, CameraSettings, reference_profile
from raspireader_pad.scoring.fusion import fuse_scores
from raspireader_pad.scoring.levels import score_trials
from raspireader_pad.scoring.manifest import HeldOutScore
from raspireader_pad.scoring.model import Model, locate_model

MEMBER_NAMES = ("network", "shapes", "specks", "texture")  # the last two are one-class
SPOOF_MEAN = np.array([3.5, 3.5, 1, 1])
READER_CHANGE = np.array([1.6, 1.0, -2.0, 1.5])
PROFILE = replace(reference_profile(), name="door", cameras={"ftir": CameraSettings(id="0")}, board_id="a")
SECOND_PROFILE = replace(PROFILE, board_id="b")
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "compatibility/version_1"


def draw_raw_scores(rng, subject_count, mean=0):
    """Return raw scores of shape (subject, impression, member)."""
    noise = (rng.normal(size=(subject_count, 1, 5)) + rng.normal(size=(subject_count, 5, 5))) / np.sqrt(2)
    return 0.8 * noise[..., :4] + 0.6 * noise[..., 4:] + mean


def build_sample(raw_scores, material=None, profile=PROFILE):
    return [
        ScoredSample(
            subject=str(subject),
            material=material,
            raw_scores=dict(zip(MEMBER_NAMES, row, strict=True)),
            profile=profile,
        )
        for subject, impressions in enumerate(raw_scores.tolist())
        for row in impressions
    ]


@cache
def build_model(fusion="weighted"):
    rng, model = np.random.default_rng(0), Model.read(locate_model("demo"))
    scored = build_sample(draw_raw_scores(rng, 40)) + build_sample(
        draw_raw_scores(rng, 20, SPOOF_MEAN), "glue"
    )
    trials = [
        HeldOutScore(
            subject=int(item.subject),
            fold=int(item.subject) % 4,
            material=item.material,
            raw_scores=item.raw_scores,
        )
        for item in scored
    ]
    members = [
        replace(model.manifest.members[0], name=name, one_class=index > 1, may_veto=True, live_only_weight=1)
        for index, name in enumerate(MEMBER_NAMES)
    ]
    manifest = replace(
        model.manifest, members=members, press=None, profile=PROFILE, simulated=False, fusion=fusion
    )
    return dataclasses.replace(model, manifest=calibrate_stills(manifest, trials), held_out=trials)


def measure_acceptance(model, mean):
    raw_scores = draw_raw_scores(np.random.default_rng(1), 1000, mean)
    return np.mean(fuse_scores(model.manifest, raw_scores)[0] < model.manifest.threshold)


@pytest.mark.parametrize("profile", [PROFILE, SECOND_PROFILE], ids=["same reader", "second reader"])
@settings(max_examples=20)
@given(seed=st.integers(0, 10_000))
def test_ten_fingers_do_not_raise_apcer_and_need_no_spoofs(profile, seed):
    model, sample = (
        build_model(),
        build_sample(draw_raw_scores(np.random.default_rng(seed), 10), None, profile),
    )
    calibrated = recalibrate_from_scores(model, sample)
    assert measure_acceptance(calibrated, SPOOF_MEAN) <= measure_acceptance(model, SPOOF_MEAN) + 0.02
    assert (calibrated.manifest.profile, calibrated.manifest.apcer.count) == (profile, 100)
    assert calibrated.manifest.apcer.value >= model.manifest.apcer.value


@pytest.mark.parametrize("count", [6, 100])
@settings(max_examples=10)
@given(seed=st.integers(0, 10_000))
def test_wrongly_rejected_fingers_change_no_score(count, seed):
    model, raw_scores = build_model(), draw_raw_scores(np.random.default_rng(seed), 2000)
    rejected = raw_scores[fuse_scores(model.manifest, raw_scores)[0] >= model.manifest.threshold][:count]
    adjusted_profile = replace(PROFILE, cameras={"ftir": CameraSettings(id="0", exposure_us=10_100)})
    calibrated = recalibrate_from_scores(model, build_sample(rejected[:, None], None, adjusted_profile))
    assert measure_acceptance(calibrated, SPOOF_MEAN) == measure_acceptance(model, SPOOF_MEAN)
    calibrated = recalibrate_from_scores(model, build_sample(rejected[:, None]))
    assert measure_acceptance(calibrated, SPOOF_MEAN) == measure_acceptance(model, SPOOF_MEAN)
    assert calibrated.held_out == model.held_out
    errors = calibrated.manifest.calibration_comparison["sample_live"]
    assert (errors.count, errors.errors_before, errors.errors_after) == (count, count, count)


@pytest.mark.parametrize("fusion", ["weighted", "mean"])
@pytest.mark.parametrize("sign", [1, -1])
def test_reader_change_is_corrected_once(fusion, sign):
    model, change = build_model(fusion), sign * 2 * READER_CHANGE
    sample = build_sample(draw_raw_scores(np.random.default_rng(2), 10, change))
    calibrated = recalibrate_from_scores(model, sample)

    def measure_total_error(candidate):
        return 1 - measure_acceptance(candidate, change) + measure_acceptance(candidate, SPOOF_MEAN + change)

    # Mean fusion only moves its threshold, which cannot undo the saturation of its members.
    assert measure_total_error(calibrated) < measure_total_error(model) * (0.7 if fusion == "mean" else 0.5)
    assert calibrated.manifest.apcer is None  # the shift is too large for the stored spoofs
    repeated = recalibrate_from_scores(calibrated, sample)
    assert measure_total_error(repeated) == measure_total_error(calibrated)


def test_stored_spoofs_are_not_assumed_to_follow_a_correction():
    model, change = build_model(), np.array([1.2, 1.2, -2, 1])
    calibrated = recalibrate_from_scores(
        model, build_sample(draw_raw_scores(np.random.default_rng(3), 30, change))
    )
    errors = calibrated.manifest.calibration_comparison["stored_spoofs"]
    assert errors.errors_before < errors.errors_after == calibrated.manifest.apcer.errors
    assert f"{errors.errors_before} were accepted before, and {errors.errors_after} after" in " ".join(
        calibrated.manifest.notes
    )


@pytest.mark.parametrize(
    ("profile", "subject_count", "mean", "expected_note"),
    [
        (SECOND_PROFILE, 7, 0, "requires 8 subjects, not 7"),
        (SECOND_PROFILE, 10, -2, "live scores shifted"),
        (replace(SECOND_PROFILE, processing=NO_PROCESSING), 10, 0, "another build"),
    ],
)
def test_second_reader_needs_spoofs_unless_its_scores_agree(profile, subject_count, mean, expected_note):
    rng, model = np.random.default_rng(4), build_model()
    live = build_sample(draw_raw_scores(rng, subject_count, mean), None, profile)
    spoofs = build_sample(draw_raw_scores(rng, 2, SPOOF_MEAN + mean), "wax", profile)
    manifest = recalibrate_from_scores(model, live + spoofs[:7]).manifest
    assert manifest.apcer is None
    assert expected_note in " ".join(manifest.notes)
    assert recalibrate_from_scores(model, live + spoofs).manifest.apcer.count == 10


def test_samples_of_the_first_reader_do_not_count_for_the_second():
    rng = np.random.default_rng(5)
    sample = build_sample(draw_raw_scores(rng, 10)) + build_sample(
        draw_raw_scores(rng, 1), None, SECOND_PROFILE
    )
    with pytest.raises(DataError, match=r"found 5 presentations of 1 subjects.*Excluded 50"):
        recalibrate_from_scores(build_model(), sample)


def test_accepted_spoofs_tighten_the_model_and_are_stored_once():
    rng, model = np.random.default_rng(6), build_model()
    sample = build_sample(draw_raw_scores(rng, 10)) + build_sample(
        draw_raw_scores(rng, 10, [0.5, 4, 0, 0]), "wax"
    )
    calibrated = recalibrate_from_scores(model, sample)
    errors = calibrated.manifest.calibration_comparison["sample_spoofs"]
    assert errors.errors_after < errors.errors_before
    assert len(recalibrate_from_scores(calibrated, sample).held_out) == len(model.held_out) + 50


@pytest.mark.parametrize("name", ["model", "mean_model"])
def test_format_1_model_keeps_its_scores_and_threshold(name):
    model = Model.read(FORMAT_1_DIRECTORY / name)
    sample = [
        ScoredSample(subject=str(trial.subject), material=None, raw_scores=trial.raw_scores, simulated=True)
        for trial in model.held_out
        if not trial.material
    ]
    manifest = recalibrate_from_scores(model, sample).manifest
    assert (manifest.threshold, manifest.trained_format) == (model.manifest.threshold, 1)
    assert np.array_equal(
        score_trials(manifest, model.held_out), score_trials(model.manifest, model.held_out)
    )


def test_model_without_stored_scores_is_rejected():
    with pytest.raises(ModelError, match="no stored live scores"):
        recalibrate_from_scores(dataclasses.replace(build_model(), held_out=[]), [])
