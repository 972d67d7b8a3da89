import json
import os
import shutil
import signal
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
import safetensors.torch
import torch

from raspireader_pad import Detector, load_presentation
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.errors import ConfigError, DataError, ModelError, PadError
from raspireader_pad.imaging.specs import CropSpec
from raspireader_pad.presentation import Presentation
from raspireader_pad.profile import reference_profile
from raspireader_pad.scoring.manifest import Member
from raspireader_pad.simulation import simulate
from raspireader_pad.training.dataset import Partition
from raspireader_pad.training.export import export_member
from raspireader_pad.training.learner import ClosedFormLearner, Learner
from raspireader_pad.training.members.backbone import load_pretrained_network
from raspireader_pad.training.members.gan import Discriminator
from raspireader_pad.training.pipeline import train_model
from raspireader_pad.training.recipes import Recipe, load_recipe

CLOSED_FORM_RECIPE = Recipe(members=("shapes", "casts", "texture"))
TEXTURE_RECIPE = Recipe(members=("texture",))  # the quickest to export
NETWORK_RECIPE_TOML = (
    'members = ["minutiae_gan", "patches"]\nkeep_all_members = true\npatch_steps = 60\nepochs = 12\n'
)


def train_on_directory(data_directory, output_directory, recipe=CLOSED_FORM_RECIPE, seed=0):
    samples = find_labelled_samples(data_directory)
    return train_model(samples, output_directory, recipe, recipe_name="test", seed=seed)


def write_recipe(directory, toml_text):
    path = directory / "recipe.toml"
    path.write_text(toml_text)
    return path


def test_briefly_trained_model_generalises_to_unseen_subjects(model_dir):
    detector, profile = Detector(model_dir), reference_profile(500)
    verdicts = {
        material: [
            detector.judge(simulate(2, subject=subject, material=material, profile=profile)).verdict
            for subject in range(10)
        ]
        for material in (None, "playdoh", "paper")
    }
    assert verdicts[None].count("live") >= 8
    assert "live" not in verdicts["playdoh"] + verdicts["paper"]
    assert detector.model.manifest.simulated


def test_paper_recipe_scores_the_unweighted_mean_of_five_members(cli, dataset, tmp_path):
    recipe_path = write_recipe(
        tmp_path, 'base = "paper"\ngan_width = 2\nvae_width = 2\nbatch_size = 4\nepochs = 1\nminutiae = 4'
    )
    process = cli(
        "train", dataset, "--out", tmp_path / "model", "--recipe", recipe_path, "--keep-samples", "--json"
    )
    member_names = ["gan_direct", "gan_ftir", "gan_processed", "gan_minutiae", "vae"]
    assert [member["name"] for member in json.loads(process.stdout)["members"]] == member_names
    result = Detector(tmp_path / "model").judge(find_labelled_samples(dataset)[0].load())
    assert result.score == pytest.approx(np.mean([result.scores[name] for name in member_names]))
    file_names = {path.name for path in (tmp_path / "model.training").iterdir()}
    assert file_names == {
        "validation.png",
        "validation.csv",
        *(f"samples-{name}.png" for name in member_names),
    }


def test_generated_samples_are_not_kept_by_default(dataset, tmp_path):
    (tmp_path / "model.training").mkdir()
    (tmp_path / "model.training/samples-gan_ftir.png").touch()
    recipe = Recipe(members=("vae",), keep_all_members=True, vae_width=2, region_side=32, epochs=1)
    train_on_directory(dataset, tmp_path / "model", recipe)
    file_names = {path.name for path in (tmp_path / "model.training").iterdir()}
    assert file_names == {"validation.png", "validation.csv"}


def test_discriminator_architecture_and_batch_size_match_the_paper():
    network = Discriminator(3, 16)
    layer_types = [type(layer).__name__ for layer in network.encoder]
    assert layer_types == ["Conv2d", "LeakyReLU", *["Conv2d", "GroupNorm", "LeakyReLU"] * 4]
    convolutions = [layer for layer in network.encoder if hasattr(layer, "stride")]
    assert {(layer.kernel_size, layer.stride) for layer in convolutions} == {((5, 5), (2, 2))}
    assert [tuple(output.shape) for output in network(torch.zeros(2, 3, 256, 256))] == [(2,), (2, 128)]
    assert load_recipe("paper").batch_size == 64


def test_single_view_live_only_data_gives_a_one_class_model_with_notes(prints, tmp_path):
    manifest = train_on_directory(prints / "Live", tmp_path / "model", Recipe(epochs=1))
    assert list(manifest.inputs) == ["processed"]
    assert (manifest.inputs["processed"].ppi, manifest.apcer, manifest.teer) == (500, None, None)
    assert all(member.one_class for member in manifest.members)
    assert all(member.weight and member.veto_z_score for member in manifest.members)
    notes = " ".join(manifest.notes)
    for expected in (
        "gan_direct is excluded",
        "vae uses the processed view",
        "backbone_processed is excluded",
        "gan_minutiae is excluded, as it needs spoofs",
    ):
        assert expected in notes


def test_member_with_high_validation_teer_is_excluded_with_a_note(prints, tmp_path):
    manifest = train_on_directory(prints, tmp_path / "model", Recipe(members=("gan", "shapes"), epochs=1))
    assert [member.name for member in manifest.members] == ["shapes"]
    assert "gan_processed is excluded, as it got no weight with a held-out TEER" in " ".join(manifest.notes)
    assert manifest.bpcer.count == 24  # cross-fitted, so every live presentation has a held-out score


@pytest.mark.parametrize("keep_all_members", [False, True])
def test_member_far_from_qualifying_is_pruned_unless_all_are_kept(keep_all_members, prints, tmp_path):
    data_directory = tmp_path / "data"
    for index, path in enumerate(sorted((prints / "Live").iterdir())):  # no member can learn these labels
        directory = data_directory / ("live", "spoof")[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    recipe = Recipe(members=("vae",), keep_all_members=keep_all_members, vae_width=2, region_side=32)
    train_on_directory(data_directory, tmp_path / "model", recipe)
    validation_count = len((tmp_path / "model.training/validation.csv").read_text().splitlines()) - 1
    assert validation_count >= 5 if keep_all_members else validation_count == 3


def test_held_out_scores_from_cached_features_equal_those_from_crops(prints, tmp_path, monkeypatch):
    train_on_directory(prints, tmp_path / "cached", Recipe(members=("shapes",)))
    monkeypatch.setattr(ClosedFormLearner, "compute_logits", Learner.compute_logits)
    train_on_directory(prints, tmp_path / "uncached", Recipe(members=("shapes",)))
    cached, uncached = (Detector(tmp_path / name).model.held_out for name in ("cached", "uncached"))
    for actual, expected in zip(cached, uncached, strict=True):
        assert actual.raw_scores == pytest.approx(expected.raw_scores, abs=1e-3)  # float32 rounding


def test_training_accepts_a_direct_view_of_unknown_resolution(dataset, tmp_path):
    for sample in find_labelled_samples(dataset):
        directory = tmp_path / "data" / sample.meta.label / sample.path.name
        directory.mkdir(parents=True)
        cv2.imwrite(
            str(directory / "direct.png"), cv2.resize(sample.load().views["direct"], None, fx=2, fy=2)
        )
    spec = train_on_directory(tmp_path / "data", tmp_path / "model", TEXTURE_RECIPE).inputs["direct"]
    assert spec.ppi_estimated
    assert spec.ppi == pytest.approx(1000, rel=0.15)
    result = Detector(tmp_path / "model").judge(load_presentation(next((tmp_path / "data/live").iterdir())))
    assert (result.verdict, result.image) == ("live", None)


def test_corrupt_files_and_duplicates_affect_only_the_notes(prints, tmp_path):
    data_directory = shutil.copytree(prints, tmp_path / "data")
    spoof_path = min((data_directory / "Fake").iterdir())
    shutil.copy(spoof_path, spoof_path.with_stem(f"{spoof_path.stem}z"))
    (data_directory / "Live/truncated_1.png").write_bytes(spoof_path.read_bytes()[:500])
    expected = train_on_directory(prints, tmp_path / "expected", TEXTURE_RECIPE)
    actual = train_on_directory(data_directory, tmp_path / "actual", TEXTURE_RECIPE)
    assert actual.members == expected.members
    assert actual.threshold == expected.threshold
    assert actual.training_data == expected.training_data
    assert len(actual.notes) == len(expected.notes) + 2


def test_invalid_training_input_raises_and_leaves_no_files(prints, tmp_path):
    data_directory, output_directory = shutil.copytree(prints, tmp_path / "data"), tmp_path / "model"
    with pytest.raises(DataError, match="only spoofs"):
        train_on_directory(data_directory / "Fake", output_directory)
    with pytest.raises(PadError, match="already exists"):
        train_on_directory(data_directory, data_directory)
    with pytest.raises(ConfigError, match="use patches"):
        train_on_directory(data_directory, output_directory, Recipe(members=("patch",)))
    live_paths = sorted((data_directory / "Live").iterdir())
    duplicate_path = shutil.copy(live_paths[0], data_directory / "Fake/duplicate_1.png")
    with pytest.raises(DataError, match="conflicting labels"):
        train_on_directory(data_directory, output_directory)
    duplicate_path.unlink()
    for path in live_paths[4:]:
        path.unlink()
    with pytest.raises(DataError, match="at least 2 subjects, found 1"):
        train_on_directory(data_directory, output_directory)
    assert list(tmp_path.iterdir()) == [data_directory]


@pytest.fixture(scope="module")
def backbone_directory(tmp_path_factory):
    """A tiny timm model with random weights, saved as the hub stores one."""
    import timm
    from timm.models._hub import save_for_hf

    directory = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    save_for_hf(timm.create_model("test_efficientnet"), directory, safe_serialization=True)
    return directory


def test_backbone_from_a_local_directory_learns_a_colour_view(dataset, backbone_directory, tmp_path):
    for sample in find_labelled_samples(dataset):
        # A brief run from random weights can learn only the materials that differ from skin in colour.
        if sample.meta.material in (None, "playdoh", "paper", "gold_finger", "crayola_magic"):
            directory = tmp_path / "data" / sample.path.relative_to(dataset)
            directory.mkdir(parents=True)
            shutil.copy(sample.path / "direct.png", directory)
    recipe = Recipe(members=("backbone",), backbone=str(backbone_directory), backbone_steps=160)
    manifest = train_on_directory(tmp_path / "data", tmp_path / "model", recipe)
    [member] = manifest.members
    assert member.name == "backbone_direct"
    assert member.teer < 0.3
    held_out = Detector(tmp_path / "model").model.held_out
    assert all(bool(trial.unseen_raw_scores) == bool(trial.material) for trial in held_out)
    assert manifest.unseen_apcer == manifest.levels["balanced"].unseen_apcer is not None


def test_backbone_starts_from_the_stored_weights(backbone_directory):
    stored = safetensors.torch.load_file(backbone_directory / "model.safetensors")
    network = load_pretrained_network(str(backbone_directory), 3)
    assert all(torch.equal(value, stored[name]) for name, value in network.state_dict().items())


@pytest.mark.parametrize("source", ["./absent", "no_such_network", "timm/no_such_network"])
def test_unavailable_backbone_is_an_error_and_leaves_no_files(source, prints, tmp_path):
    with pytest.raises(ConfigError, match=f"backbone '{source}' cannot be loaded.*--backbone"):
        train_on_directory(
            prints, tmp_path / "model", Recipe(members=("backbone", "shapes"), backbone=source)
        )
    assert not list(tmp_path.iterdir())


def test_material_splits_leave_each_material_out_once(dataset):
    partition = Partition([sample.meta for sample in find_labelled_samples(dataset)], 0, cross_fitted=True)
    splits, materials = partition.list_material_splits(), np.array(partition.materials)
    assert sorted(row for split in splits for row in split.unseen_rows) == list(
        np.flatnonzero(partition.is_spoof)
    )
    for split in splits:
        assert not set(materials[split.training_spoof_rows]) & set(materials[split.unseen_rows])
        assert split.held_out_fold not in partition.folds[split.training_spoof_rows]


def test_noise_does_not_make_spoofs_pass(prints, tmp_path):
    train_on_directory(prints, tmp_path / "model", Recipe(members=("shapes",)))
    detector, rng = Detector(tmp_path / "model"), np.random.default_rng(0)
    for sample in find_labelled_samples(prints / "Fake"):
        presentation = sample.load()
        image = presentation.views["processed"]
        noisy = np.clip(np.rint(image + rng.normal(0, 4, image.shape)), 0, 255).astype(np.uint8)
        assert detector.judge(Presentation({"processed": noisy}, presentation.meta)).verdict != "live"


def test_invalid_recipe_error_suggests_valid_names(tmp_path):
    with pytest.raises(ConfigError, match="did you mean 'gan_width'"):
        load_recipe(str(write_recipe(tmp_path, "gan_witdh = 8")))
    with pytest.raises(ConfigError, match="default, paper"):
        load_recipe("papr")


def test_export_rejects_a_graph_that_disagrees_with_pytorch():
    class ExportDependentScorer(torch.nn.Module):
        """The exported graph omits a branch that only the second example takes."""

        def forward(self, crops):
            mean = crops.float().mean((1, 2, 3))
            return (mean if torch.onnx.is_in_onnx_export() or mean[0] > 100 else -mean), mean[None]

    crop_spec = CropSpec(view="processed", placement="region", side=16, ppi=500)
    member = Member(name="mismatched", crop=crop_spec, one_class=True, multiply_adds=0, test_logit=0)
    examples = [torch.full((1, 16, 16, 1), grey_level, dtype=torch.uint8) for grey_level in (200, 50)]
    with pytest.raises(ModelError, match="does not agree"):
        export_member(member, ExportDependentScorer(), examples)


def test_exported_graphs_contain_no_source_paths(model_dir):
    graphs = [path.read_bytes() for path in model_dir.glob("*.onnx")]
    assert graphs
    assert not any(text in graph for graph in graphs for text in (b'.py"', b"site-packages", b"stack_trace"))


def test_resumed_run_gives_the_same_model_as_an_uninterrupted_run(cli, prints, tmp_path):
    recipe_path = write_recipe(tmp_path, NETWORK_RECIPE_TOML)
    arguments = ["train", prints, "--recipe", recipe_path, "--seed", "5", "--json", "--out"]
    expected_digest = json.loads(cli(*arguments, tmp_path / "uninterrupted").stdout)["digest"]
    command = [sys.executable, "-m", "raspireader_pad", *arguments, tmp_path / "interrupted"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(tmp_path.glob("interrupted.training/*/*/*.checkpoint")):
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert "to resume" in process.stderr.read()
    assert not (tmp_path / "interrupted").exists()
    resumed_process = cli(*arguments, tmp_path / "interrupted")
    assert "Resuming" in resumed_process.stderr
    assert json.loads(resumed_process.stdout)["digest"] == expected_digest
    assert not list(tmp_path.rglob("*.crops"))


def test_different_seeds_give_different_models(prints, tmp_path):
    first, second = (
        train_on_directory(prints, tmp_path / str(seed), TEXTURE_RECIPE, seed) for seed in (0, 1)
    )
    assert first.threshold != second.threshold


WORKER_SCRIPT = """
import numpy as np
import torch
from raspireader_pad.cli import main
from raspireader_pad.training import pipeline

def run_and_save_state(trainers, run_trainers=pipeline.run_trainers):
    run_trainers(trainers)
    weights = [
        parameter.flatten()
        for trainer in trainers
        for component in (trainer.learner.scorer, *trainer.learner.checkpoint_components)
        if isinstance(component, torch.nn.Module)
        for parameter in component.parameters()
    ]
    training_set = trainers[0].training_set
    batch = training_set.sample_batch(training_set.live_rows, 8, np.random.default_rng(0))
    torch.save((torch.cat(weights), batch), f"rank{training_set.process_group.rank}.pt")

pipeline.run_trainers = run_and_save_state
main()
"""


def test_two_ranks_train_identical_weights_from_different_batch_shards(prints, backbone_directory, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER_SCRIPT)
    recipe_path = write_recipe(
        tmp_path,
        f'backbone = "{backbone_directory}"\nbackbone_steps = 20\n'
        'members = ["gan", "vae", "backbone", "shapes"]\nepochs = 2\nbatch_size = 8',
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*torchrun, "worker.py", "train", prints, "--out", "model", "--recipe", recipe_path]
    process = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    rank0_weights, rank0_batch = torch.load(tmp_path / "rank0.pt")
    rank1_weights, rank1_batch = torch.load(tmp_path / "rank1.pt")
    assert torch.equal(rank0_weights, rank1_weights)
    assert len(rank0_batch) == len(rank1_batch) == 4
    assert not torch.equal(rank0_batch, rank1_batch)
    presentation = load_presentation(min((prints / "Live").iterdir()))
    assert Detector(tmp_path / "model").judge(presentation).score is not None
