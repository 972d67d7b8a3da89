import dataclasses
import json
import shutil

import pytest
from msgspec.structs import replace

from raspireader_pad.datasets.deduplication import compute_content_digest
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.evaluation.batch import evaluate_model, judge_samples
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.model import Model


@pytest.fixture
def small_dataset(dataset, tmp_path):
    """Three live presentations and three attacks, under new names."""
    samples = find_labelled_samples(dataset)
    for label, directory in ("live", "live"), ("spoof", "spoof/latex"):
        for index, sample in enumerate([sample for sample in samples if sample.meta.label == label][:3]):
            shutil.copytree(sample.path, tmp_path / "data" / directory / f"{label}{index}_0")
    return tmp_path / "data"


def write_modified_model(model_dir, directory, **changes):
    dataclasses.replace(Model.read(model_dir), **changes).write(directory)
    return directory


def test_error_rates_match_the_verdicts(model_dir, small_dataset):
    detector = Detector(model_dir)
    samples = find_labelled_samples(small_dataset)
    accepted_labels = [sample.meta.label for sample in samples if detector.judge(sample.load())]
    evaluation, _ = evaluate_model(detector, small_dataset, threshold=None, fdr=0.002)
    assert (evaluation.apcer, evaluation.bpcer) == (
        accepted_labels.count("spoof") / 3,
        (3 - accepted_labels.count("live")) / 3,
    )
    assert [member.name for member in evaluation.members] == [
        member.name for member in detector.model.manifest.members
    ]
    assert sum(member.weight_fraction for member in evaluation.members) == pytest.approx(1)

    accept_all, _ = evaluate_model(detector, small_dataset, threshold=1, fdr=0.002)
    assert (accept_all.apcer, accept_all.bpcer) == (1, 0)


def test_batch_preserves_order_and_drops_images(model_dir, small_dataset):
    samples = find_labelled_samples(small_dataset)
    results = list(judge_samples(Detector(model_dir), samples))
    assert [item.sample for item in results] == samples
    assert any(item.result for item in results)
    assert all(item.result.image is None for item in results)


def test_corrupt_files_and_duplicates_are_counted(model_dir, small_dataset):
    (small_dataset / "live/broken_0.png").write_bytes(b"not an image")
    shutil.copytree(small_dataset / "live/live0_0", small_dataset / "live/copy_0")
    evaluation, _ = evaluate_model(Detector(model_dir), small_dataset, threshold=1, fdr=0.002)
    assert (evaluation.counts.live, evaluation.bpcer, evaluation.duplicates) == (5, 1 / 5, 1)
    assert evaluation.unjudged.by_reason == {"unreadable_input": 1}
    assert any("broken_0.png" in note for note in evaluation.notes)
    assert any("duplicates" in note for note in evaluation.notes)


@pytest.mark.parametrize("overlap_count", [0, 2])
def test_training_overlap_is_reported_in_every_output(cli, model_dir, small_dataset, tmp_path, overlap_count):
    digests = frozenset(
        compute_content_digest(sample.load())
        for sample in find_labelled_samples(small_dataset)[:overlap_count]
    )
    model, report_path = (
        write_modified_model(model_dir, tmp_path / "model", training_digests=digests),
        tmp_path / "report.html",
    )
    process = cli("evaluate", small_dataset, "--model", model, "--json", "--report", report_path)
    summary = json.loads(process.stdout)
    assert (summary["overlap"], summary["simulated"]) == (overlap_count, True)
    for output in process.stderr, " ".join(summary["warnings"]), report_path.read_text():
        assert ("overlaps" in output) == bool(overlap_count)
    assert all(member["name"] in report_path.read_text() for member in summary["members"])
    assert "(simulated)</title>" in report_path.read_text()


def test_simulated_data_marks_the_evaluation_of_a_real_model(model_dir, small_dataset, tmp_path):
    manifest = replace(Model.read(model_dir).manifest, simulated=False)
    detector = Detector(write_modified_model(model_dir, tmp_path / "model", manifest=manifest))
    assert evaluate_model(detector, small_dataset, threshold=None, fdr=0.002)[0].simulated is True
