import csv
from itertools import product

import cv2
import msgspec
import numpy as np
import pytest

from raspireader_pad.presentation import Meta
from raspireader_pad.profile import reference_profile
from raspireader_pad.simulation import MATERIALS, SITES, dataset_plan
from raspireader_pad.simulation.materials import get_site


def test_three_subjects_cover_the_twelve_materials():
    specs = list(dataset_plan(3))
    assert len(MATERIALS) == 12
    assert sorted(spec.material for spec in specs if spec.material) == sorted(MATERIALS)
    assert sum(spec.material is None for spec in specs) == 12


def test_nine_subjects_cover_every_material_at_every_site():
    combinations = {(spec.material, get_site(spec.subject)) for spec in dataset_plan(9)}
    assert combinations == set(product([None, *MATERIALS], SITES))


def test_every_presentation_has_a_distinct_placement():
    specs = list(dataset_plan(12))
    assert len({(spec.subject, spec.finger, spec.impression) for spec in specs}) == len(specs) == 96


def test_command_writes_the_plan(cli, tmp_path):
    output_directory = tmp_path / "отпечатки"
    assert (
        "16 simulated" in cli("simulate", output_directory, "--subjects", 2, "--seed", 7, "--ppi", 300).stdout
    )
    with (output_directory / "manifest.csv").open(newline="") as manifest:
        rows = list(csv.DictReader(manifest))
    assert list(rows[0]) == ["path", "label", "material", "subject", "finger", "site", "ppi"]
    assert {output_directory / row["path"] for row in rows} == {
        path.parent for path in output_directory.rglob("meta.json")
    }
    for row, spec in zip(rows, dataset_plan(2), strict=True):
        directory, expected = output_directory / row["path"], spec.render(7, reference_profile(300))
        assert directory.parent == output_directory / row["label"] / row["material"]
        assert directory.name.rpartition("_")[0] == row["subject"] == expected.meta.subject
        assert msgspec.json.decode((directory / "meta.json").read_bytes(), type=Meta) == expected.meta
        for view, image in expected.views.items():
            stored = cv2.imdecode(np.fromfile(directory / f"{view}.png", np.uint8), cv2.IMREAD_UNCHANGED)
            assert np.array_equal(stored, image)


def test_command_does_not_modify_a_non_empty_directory(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already exists" in cli("simulate", tmp_path, status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("ppi", ["0", "nan", "100000"])
def test_command_rejects_out_of_range_ppi(cli, tmp_path, ppi):
    assert "ppi must be" in cli("simulate", tmp_path / "output", "--ppi", ppi, status=1).stderr
    assert not any(tmp_path.iterdir())
