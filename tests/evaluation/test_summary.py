import random
from contextlib import nullcontext

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from raspireader_pad.config import Config
from raspireader_pad.errors import DataError, ModelError
from raspireader_pad.evaluation.formatting import build_rate_table, format_percent
from raspireader_pad.evaluation.report import render_report
from raspireader_pad.evaluation.results import Provenance
from raspireader_pad.evaluation.summary import MAX_MATERIALS, evaluate
from raspireader_pad.evaluation.trials import Trial
from raspireader_pad.scoring.fitness import assess_model_fitness
from raspireader_pad.scoring.model import Model, locate_model
from raspireader_pad.service.model_validation import validate_model

TRIALS = [
    Trial(0.1, "live", subject="a", scores={"good": 0.1, "bad": 0.9}),
    Trial(0.2, "live", subject="a", scores={"good": 0.1, "bad": 0.9}),
    Trial(0.5, "live", subject="b", scores={"good": 0.1, "bad": 0.9}),
    Trial(None, "live", subject="b", reason="partial_finger"),
    Trial(0.3, "spoof", "latex", "c", {"good": 0.9, "bad": 0.1}),
    Trial(0.9, "spoof", "latex", "c", {"good": 0.9, "bad": 0.1}),
    Trial(0.5, "spoof", "glue", "d", {"good": 0.9, "bad": 0.1}),
    Trial(None, "spoof", "glue", "d", reason="no_finger"),
    Trial(0.8, "spoof", None, "e", {"good": 0.9, "bad": 0.1}),
]


def test_rates_match_worked_example():
    evaluation = evaluate(TRIALS, threshold=0.5, fdr=0.25)
    assert (evaluation.apcer, evaluation.bpcer, evaluation.bpcer20, evaluation.tdr_at_fdr) == (
        1 / 5,
        2 / 4,
        2 / 4,
        3 / 5,
    )
    assert evaluation.apcer_by_material == {"glue": 0, "latex": 0.5, "unspecified": 0}
    assert (evaluation.worst_material, evaluation.apcer_worst) == ("latex", 0.5)
    assert (evaluation.bounds.apcer.groups, evaluation.bounds.bpcer.groups) == (3, 2)


def test_unjudged_trials_are_reported_by_label_and_reason():
    evaluation = evaluate(TRIALS, threshold=0.5, fdr=0.002)
    assert evaluation.unjudged.fraction == 2 / 9
    assert evaluation.unjudged.fraction_by_label == {"live": 1 / 4, "spoof": 1 / 5}
    assert evaluation.unjudged.by_reason == {"no_finger": 1, "partial_finger": 1}
    assert evaluation.materials["glue"].unjudged == 1
    assert "2 of 9" in evaluation.warnings[0]
    assert evaluation.tdr_at_fdr is None
    assert any("No threshold reaches" in note for note in evaluation.notes)


def test_each_member_has_its_own_metrics():
    good, bad = evaluate(TRIALS, threshold=0.5, fdr=0.01, weights={"good": 3, "bad": 1}).members
    assert (good.weight_fraction, good.teer, good.teer_by_material["latex"]) == (0.75, 1 / 8, 1 / 8)
    assert (bad.weight_fraction, bad.bpcer20, bad.teer_by_material["latex"]) == (0.25, 1, 1)


@pytest.mark.parametrize(("live", "too_small"), [(1499, True), (1500, False)])
def test_small_sample_adds_a_note(live, too_small):
    evaluation = evaluate([Trial(0.1, "live")] * live + [Trial(0.9, "spoof")] * 60, threshold=0.5, fdr=0.002)
    assert any("too small" in note and "1,500" in note for note in evaluation.notes) == too_small


def test_inverted_scores_give_a_warning_and_are_not_flipped():
    evaluation = evaluate([Trial(0.9, "live"), Trial(0.1, "spoof")], threshold=None, fdr=0.01)
    assert evaluation.teer == 1
    assert "worse than chance" in evaluation.warnings[0]


def test_trial_order_does_not_change_the_evaluation():
    rng = random.Random(0)
    trials = [
        Trial(rng.random(), rng.choice(["live", "spoof"]), subject=rng.choice([None, *"abcdefgh"]))
        for _ in range(200)
    ]
    assert evaluate(trials, threshold=0.5, fdr=0.1) == evaluate(trials[::-1], threshold=0.5, fdr=0.1)


def test_too_many_materials_are_rejected():
    with pytest.raises(DataError, match="limit"):
        evaluate(
            [Trial(0.9, "spoof", f"m{index}") for index in range(MAX_MATERIALS + 1)], threshold=0.5, fdr=0.01
        )


def test_format_percent_never_rounds_to_zero_or_one():
    assert [format_percent(rate) for rate in (0, 1e-6, 1 - 1e-6, 1)] == [
        "0.00%",
        "<0.01%",
        ">99.99%",
        "100.00%",
    ]


trial_strategy = st.builds(
    Trial,
    score=st.none() | st.floats(),
    label=st.sampled_from(["live", "spoof"]),
    material=st.none() | st.text(max_size=3),
    subject=st.sampled_from([None, "a", "b"]),
)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(st.lists(trial_strategy, min_size=1, max_size=8), st.none() | st.floats(-1e300, 1e300))
def test_any_trials_give_consistent_metrics_and_a_report(trials, threshold):
    evaluation = evaluate(trials, threshold=threshold, fdr=0.01)
    assert msgspec.json.decode(msgspec.json.encode(evaluation), type=type(evaluation)) == evaluation
    assert sum(material.count for material in evaluation.materials.values()) == evaluation.counts.spoof
    for name in "teer", "apcer", "bpcer":
        if bounds := getattr(evaluation.bounds, name):
            assert 0 <= bounds.low <= getattr(evaluation, name) <= bounds.high <= 1
    html = render_report(evaluation, trials)
    assert b"Unjudged" in html
    assert b"nan," not in html


def test_subject_names_are_case_insensitive():
    trials = [Trial(0.1, "live", subject=name) for name in ("Ann", "ann", "ANN", "bo")]
    assert evaluate(trials, threshold=0.5, fdr=0.002).counts.live_subjects == 2


def build_material_trials(**accepted_and_total_counts):
    return [Trial(0.1, "live")] * 50 + [
        Trial(0.2 if index < accepted_count else 0.9, "spoof", material)
        for material, (accepted_count, total_count) in accepted_and_total_counts.items()
        for index in range(total_count)
    ]


def test_no_material_is_the_worst_if_no_spoof_is_accepted():
    evaluation = evaluate(build_material_trials(clay=(0, 60), glue=(0, 5)), threshold=0.5, fdr=0.01)
    assert (evaluation.worst_material, evaluation.worst_materials, evaluation.apcer_worst) == (None, [], 0)
    assert evaluation.bounds.apcer_worst == evaluation.materials["glue"].apcer  # the widest bounds
    assert "clay" not in evaluation.summary
    assert "upper bound for spoofs exceeds" in evaluation.summary


def test_materials_are_sorted_by_rate_and_ties_are_reported():
    trials = build_material_trials(clay=(1, 20), glue=(4, 20), latex=(0, 20), wax=(2, 10))
    evaluation = evaluate(trials, threshold=0.5, fdr=0.01)
    assert list(evaluation.materials)[2:] == list(evaluation.apcer_by_material)[2:] == ["clay", "latex"]
    assert (evaluation.worst_material, evaluation.worst_materials) == ("wax", ["wax", "glue"])
    assert "20.0% of spoofs of each of the worst materials, wax, glue (95% bounds" in evaluation.summary
    assert build_rate_table(evaluation).rows[0][:2] == ["APCER, worst (tie: wax, glue)", "20.00%"]


@pytest.mark.parametrize(
    ("counts", "threshold", "simulated", "expected", "expected_text"),
    [
        ({"glue": (3, 20)}, 0.5, False, True, "Fit for a door: it accepts 15.0%"),
        ({"glue": (4, 20), "wax": (0, 200)}, 0.5, False, False, "Not fit for a door: it accepts 20.0%"),
        ({"glue": (0, 20)}, 0.5, True, False, "Not fit for a door: the figures come from simulated"),
        ({"glue": (0, 20)}, 0.05, False, False, "Not fit for a door: it rejects most live fingers"),
        ({"glue": (0, 20)}, None, False, None, "cannot be assessed without a threshold"),
        ({}, 0.5, False, None, "cannot be assessed without spoofs"),
    ],
)
def test_summary_states_the_result_of_the_gate(counts, threshold, simulated, expected, expected_text):
    origin = Provenance(simulated=simulated)
    evaluation = evaluate(build_material_trials(**counts), threshold=threshold, fdr=0.01, origin=origin)
    assert evaluation.fit_for_door is expected
    assert expected_text in evaluation.summary


@pytest.mark.parametrize("stored_apcer", [None, 0.15, 0.16])
def test_fitness_agrees_with_the_daemon(stored_apcer, tmp_path):
    manifest = Model.read(locate_model("demo")).manifest
    apcer = stored_apcer and replace(manifest.apcer, value=stored_apcer)
    manifest = replace(manifest, simulated=False, levels={}, apcer=apcer)
    evaluation = evaluate(build_material_trials(glue=(0, 60)), threshold=0.5, fdr=0.01, manifest=manifest)
    is_fit = stored_apcer == 0.15
    assert evaluation.fit_for_door == assess_model_fitness(manifest).is_fit == is_fit
    with nullcontext() if is_fit else pytest.raises(ModelError, match="APCER"):
        validate_model(Config(state_dir=str(tmp_path)), manifest, "digest")
