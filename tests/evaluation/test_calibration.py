import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from raspireader_pad.config import Config
from raspireader_pad.errors import ModelError
from raspireader_pad.evaluation.calibration import calibrate_stills
from raspireader_pad.imaging.specs import ViewSpec, build_region_crop_spec
from raspireader_pad.scoring.fusion import evidence_to_score, find_vetoes, fuse_scores, score_to_evidence
from raspireader_pad.scoring.levels import TrialLabels, estimate_upper_quantile, select_thresholds
from raspireader_pad.scoring.manifest import (
    FORMAT_VERSION,
    HeldOutScore,
    Manifest,
    Member,
    TrainingDataSummary,
)
from raspireader_pad.service.model_validation import validate_model

UNCALIBRATED_MANIFEST = Manifest(
    format=FORMAT_VERSION,
    simulated=True,
    recipe="test",
    seed=0,
    inputs={"processed": ViewSpec(colour=False, ppi=500, min_size=(300, 300), max_size=(300, 300))},
    profile=None,
    members=[
        Member(
            name=name,
            crop=build_region_crop_spec("processed"),
            one_class=name == "anomaly",
            multiply_adds=1,
            test_logit=0,
            weight=1,
        )
        for name in ("supervised", "anomaly")
    ],
    fusion="weighted",
    target_bpcer=0.01,
    training_data=TrainingDataSummary(
        live_count=0, live_subject_count=0, spoof_counts={}, spoof_subject_count=0
    ),
    training_notes=[],
)


def sample_raw_scores(rng, count, shift=(0, 0)):
    """Return raw scores of shape (subject, impression, member), with an intra-subject correlation of 0.5."""
    return (rng.normal(size=(count, 1, 2)) + rng.normal(size=(count, 5, 2))) / np.sqrt(2) + shift


def build_trials(raw_scores, material=None):
    return [
        HeldOutScore(
            subject=subject,
            fold=subject % 4,
            material=material,
            raw_scores={"supervised": supervised, "anomaly": anomaly},
        )
        for subject, impressions in enumerate(raw_scores.tolist())
        for supervised, anomaly in impressions
    ]


def measure_rejection_rate(manifest, raw_scores, level="balanced"):
    return np.mean(fuse_scores(manifest, raw_scores)[0] >= manifest.get_threshold(level))


def calibrate_on(live, **spoofs_by_material):
    trials = build_trials(live)
    for material, raw_scores in spoofs_by_material.items():
        trials += build_trials(raw_scores, material)
    return calibrate_stills(UNCALIBRATED_MANIFEST, trials)


@pytest.mark.parametrize("fusion", ["weighted", "mean"])
@pytest.mark.parametrize(("spoof_count", "low", "high"), [(20, 0.005, 0.03), (0, 0.07, 0.14)])
def test_bpcer_on_new_subjects_is_the_target_with_spoofs_and_the_maximum_without(
    fusion, spoof_count, low, high
):
    rng, rates = np.random.default_rng(0), []
    for _ in range(8):
        trials = build_trials(sample_raw_scores(rng, 40))
        trials += build_trials(sample_raw_scores(rng, spoof_count, (9, 9)), "glue")
        manifest = calibrate_stills(replace(UNCALIBRATED_MANIFEST, fusion=fusion), trials)
        rates.append(measure_rejection_rate(manifest, sample_raw_scores(rng, 2000)))
        assert (manifest.apcer is None) == (not spoof_count)
    assert low < np.mean(rates) < high


def test_one_atypical_live_subject_does_not_admit_the_spoofs():
    rng = np.random.default_rng(5)
    live = sample_raw_scores(rng, 10)
    live[0] += (9, 0)
    manifest = calibrate_on(live, glue=sample_raw_scores(rng, 10, (7, 0)))
    assert measure_rejection_rate(manifest, sample_raw_scores(rng, 2000, (7, 0))) > 0.9


@given(st.integers(0, 1000), st.floats(0, 12), st.integers(1, 12))
def test_levels_are_ordered_and_fewer_spoofed_subjects_never_loosen_them(seed, shift, subject_count):
    rng = np.random.default_rng(seed)
    evidence, materials = (
        np.r_[rng.normal(size=200), rng.normal(shift, size=60)],
        np.repeat(["", "glue"], [200, 60]),
    )
    everything = np.ones(260, bool)

    def select_for(count):
        labels = TrialLabels(materials, np.arange(260) % count, np.zeros(260, int), everything)
        return list(select_thresholds(evidence, labels, everything, 0.02).values())

    few, many = select_for(subject_count), select_for(subject_count + 10)
    assert many == sorted(many, reverse=True)
    assert np.all(np.array(few) <= np.array(many) + 0.05)  # the spacing of the candidate thresholds


def test_apcer_is_that_of_the_worst_material():
    rng = np.random.default_rng(6)
    easy = {f"easy{index}": sample_raw_scores(rng, 12, (12, 0)) for index in range(7)}
    manifest = calibrate_on(sample_raw_scores(rng, 40), **easy, skin=sample_raw_scores(rng, 12))
    assert manifest.levels["balanced"].worst_material == "skin"
    assert (manifest.apcer.value > 0.7, manifest.apcer.count) == (True, 60)
    assert manifest.bpcer.value < 0.15
    with pytest.raises(ModelError, match=r"for 'skin' is .*above the limit"):
        validate_model(Config(state_dir="/nonexistent"), replace(manifest, simulated=False), "digest")


def test_live_only_evidence_rejects_a_new_material_short_of_the_veto():
    rng = np.random.default_rng(7)
    manifest = calibrate_on(sample_raw_scores(rng, 200), glue=sample_raw_scores(rng, 20, (9, 1)))
    new_material = np.array([-1, 3.6])
    assert manifest.members[1].weight == 0
    assert measure_rejection_rate(manifest, new_material) == 1
    assert find_vetoes(manifest, new_material) == ["the live-only evidence"]


def test_unseen_apcer_uses_the_scores_of_members_fitted_without_the_material():
    rng = np.random.default_rng(8)
    trials = build_trials(sample_raw_scores(rng, 40))
    for material, unseen_score in ("glue", 9), ("latex", -3):
        spoofs = build_trials(sample_raw_scores(rng, 12, (9, -1)), material)
        trials += [replace(trial, unseen_raw_scores={"supervised": unseen_score}) for trial in spoofs]
    manifest = calibrate_stills(UNCALIBRATED_MANIFEST, trials)
    assert (manifest.apcer.value, manifest.unseen_apcer.value) == (0, 1)


def test_member_near_chance_gets_no_weight():
    rng = np.random.default_rng(9)
    manifest = calibrate_on(sample_raw_scores(rng, 200), glue=sample_raw_scores(rng, 200, (0, 3)))
    assert (manifest.members[0].weight, manifest.members[0].live_only_weight) == (0, 0)


@pytest.mark.parametrize(("shift", "is_weighted"), [((2.6, 2.1), False), ((2.1, 2.6), True)])
def test_one_class_member_joins_the_two_class_evidence_only_if_it_is_better(shift, is_weighted):
    rng = np.random.default_rng(0)
    manifest = calibrate_on(sample_raw_scores(rng, 200), latex=sample_raw_scores(rng, 200, shift))
    supervised, anomaly = manifest.members
    assert supervised.weight and anomaly.live_only_weight
    assert bool(anomaly.weight) == is_weighted


def test_zero_weight_one_class_member_still_vetoes():
    rng = np.random.default_rng(1)
    manifest = calibrate_stills(
        UNCALIBRATED_MANIFEST,
        build_trials(sample_raw_scores(rng, 40)) + build_trials(sample_raw_scores(rng, 20, (7, -1)), "glue"),
    )
    assert manifest.members[1].weight == 0
    assert manifest.apcer.value == 0
    scores, _ = fuse_scores(manifest, np.array([[0, 0], [-50, 8], [7, -50]], float))
    assert (scores >= manifest.threshold).tolist() == [False, True, True]


def test_error_rates_exclude_in_sample_presentations():
    trials = build_trials(sample_raw_scores(np.random.default_rng(2), 40))
    biased_trials = [
        replace(
            trial,
            raw_scores=trial.raw_scores | {"anomaly": trial.raw_scores["anomaly"] - 3},
            in_sample_members=["anomaly"],
        )
        if trial.fold
        else trial
        for trial in trials
    ]
    manifest = calibrate_stills(UNCALIBRATED_MANIFEST, biased_trials)
    assert (manifest.bpcer.count, manifest.bpcer.groups) == (50, 10)
    assert (
        manifest.bpcer.value < 0.2
    )  # 10% is the target without spoofs; biased scores would give nearly 100%


def test_mean_fusion_averages_member_scores():
    manifest = calibrate_stills(
        replace(UNCALIBRATED_MANIFEST, fusion="mean"),
        build_trials(sample_raw_scores(np.random.default_rng(3), 8)),
    )
    score, member_scores = fuse_scores(manifest, np.log([1, 3]))
    assert (score, *member_scores) == pytest.approx([0.625, 0.5, 0.75])


def test_large_sample_quantile_matches_the_distribution():
    assert estimate_upper_quantile(np.random.default_rng(4).normal(size=100_000), 0.01) == pytest.approx(
        2.33, abs=0.05
    )


@given(st.floats(-1e6, 1e6))
def test_extreme_scores_stay_ordered_and_invertible(evidence):
    assert 0 < evidence_to_score(evidence) < evidence_to_score(evidence + 0.01) < 1
    assert score_to_evidence(float(evidence_to_score(evidence))) == pytest.approx(
        evidence, rel=1e-6, abs=1e-6
    )
