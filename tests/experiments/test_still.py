import json

import cv2
import pytest

from raspireader_pad.simulation import MATERIALS, write_dataset


@pytest.fixture
def recipe_path(tmp_path):
    """The paper recipe, reduced to minimal networks and one epoch."""
    path = tmp_path / "minimal.toml"
    path.write_text(
        'base = "paper"\ngan_width = 2\nvae_width = 2\ncnn_width = 2\n'
        "batch_size = 8\nepochs = 1\nminutiae = 2"
    )
    return path


def test_paper_experiment_writes_all_tables_and_figures_marked_as_simulated(cli, recipe_path, tmp_path):
    write_dataset(tmp_path / "data", subjects=9, ppi=500)
    output = cli("experiment", "paper", "data", "--recipe", recipe_path, "--with-prints", cwd=tmp_path).stdout
    titles = [line for line in output.splitlines() if line.startswith("Table")]
    assert [title[6] for title in titles] == list("123445")
    assert all(title.endswith("(simulated data)") for title in titles)
    assert "1,500" in output  # the number of live presentations required for an FDR of 0.2%

    output_directory = tmp_path / "experiment-paper"
    report = json.loads((output_directory / "results.json").read_text())
    tdr_tables = [table for title, table in report["tables"].items() if title.startswith("Table 4")]
    assert sorted(material for table in tdr_tables for material in table["columns"][1:]) == sorted(MATERIALS)
    assert all(cell.endswith("%") for table in tdr_tables for row in table["rows"] for cell in row[1:])
    evaluations = report["results"]["Set 1"]
    assert {"Binary CNN", "GAN features + OCSVM", "GAN features + GMM", "vae"} < evaluations.keys()
    assert evaluations["Texture + OCSVM"]["materials"]["playdoh"]["teer"] < 0.2
    assert report["simulated"]
    for file_name in ("figure-6.png", "figure-9.png", "figures-1-3-7-8.png"):
        assert cv2.imread(str(output_directory / file_name)).std() > 10
    assert not (tmp_path / "experiment-paper.training").exists()


def test_leave_material_out_reports_each_material_and_writes_no_images(cli, recipe_path, tmp_path):
    data_directory = tmp_path / "data"
    write_dataset(data_directory, subjects=6, ppi=500)
    manifest_path = data_directory / "manifest.csv"
    rows = [line.split(",") for line in manifest_path.read_text().splitlines()]
    for index, row in enumerate(row for row in rows if row[1] == "spoof"):
        row[2] = ("with/slash", "other")[index % 2]
    manifest_path.write_text("\n".join(map(",".join, rows)))
    recipe_path.write_text(recipe_path.read_text() + '\nmembers = ["vae"]')
    process = cli(
        "experiment", "leave-material-out", data_directory, "--recipe", recipe_path, "--json", cwd=tmp_path
    )
    tested_materials = {
        split_name: list(evaluations["Binary CNN"]["materials"])
        for split_name, evaluations in json.loads(process.stdout)["results"].items()
    }
    assert tested_materials == {"other": ["other"], "with/slash": ["with/slash"]}
    assert not list((tmp_path / "experiment-leave-material-out").glob("*.png"))
