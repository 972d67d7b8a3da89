import os

import numpy as np
import pytest
from PIL import Image

from raspireader_pad import Presentation, load_presentation
from raspireader_pad.datasets.deduplication import compute_content_digest
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import PadError, UnscorableError
from raspireader_pad.presentation import Meta
from raspireader_pad.profile import reference_profile
from raspireader_pad.verdict import Reason

COLOUR = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)
VIEWS = {"direct": COLOUR, "ftir": COLOUR[::-1], "processed": COLOUR[..., 0]}
META = Meta(
    label="spoof", material="latex", subject="s1", ppi=950, profile=reference_profile(950), simulated=True
)


@pytest.mark.parametrize("view_names", [["direct", "ftir", "processed"], ["ftir"], ["processed"]])
def test_save_and_load_round_trip(tmp_path, view_names):
    saved = Presentation({name: VIEWS[name] for name in view_names}, META)
    save_presentation(saved, tmp_path / "new" / "a")
    loaded = load_presentation(tmp_path / "new" / "a")
    assert loaded.meta == META
    assert list(loaded.views) == view_names
    assert all(np.array_equal(loaded.views[name], VIEWS[name]) for name in view_names)
    assert compute_content_digest(loaded) == compute_content_digest(saved)


def test_real_presentation_is_owner_only_and_never_overwritten(tmp_path):
    save_presentation(Presentation(VIEWS), tmp_path / "a")
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    with pytest.raises(PadError, match="already exists"):
        save_presentation(Presentation(VIEWS), tmp_path / "a")


def test_digest_depends_only_on_pixels(tmp_path):
    Image.fromarray(VIEWS["processed"]).save(tmp_path / "a.png")
    Image.fromarray(VIEWS["processed"]).convert("RGB").save(tmp_path / "b.bmp")
    Image.fromarray(VIEWS["processed"].reshape(24, 20)).save(tmp_path / "c.png")
    png_digest, bmp_digest, reshaped_digest = (
        compute_content_digest(load_presentation(path)) for path in sorted(tmp_path.iterdir())
    )
    assert png_digest == bmp_digest != reshaped_digest
    assert len(png_digest) == 16


def test_single_view_file_keeps_its_role_and_simulated_flag(tmp_path):
    save_presentation(Presentation(VIEWS, META), tmp_path / "a")
    ftir, processed = (load_presentation(tmp_path / "a" / f"{view}.png") for view in ("ftir", "processed"))
    assert (list(ftir.views), ftir.meta) == (["ftir"], META)
    assert (processed.meta.simulated, processed.meta.ppi, processed.meta.profile) == (True, 500, None)


def test_original_software_layout_implies_the_reference_profile(file_tree):
    root = file_tree.write_files("a/Color.PNG", "a/ftir.png", "a/matching.png", "b/direct.png", "b/ftir.png")
    original = load_presentation(root / "a")
    assert list(original.views) == ["direct", "ftir", "processed"]
    assert (original.meta.profile, original.meta.ppi) == (reference_profile(), 1900)
    assert load_presentation(root / "b").meta == Meta()
    file_tree.write_files(text_files={"a/meta.json": '{"ppi": 1800}'})
    assert load_presentation(root / "a").meta.ppi == 1800


def test_error_names_both_files_of_a_duplicated_view(file_tree):
    with pytest.raises(UnscorableError, match=r"FTIR\.bmp and ftir\.png"):
        load_presentation(file_tree.write_files("ftir.png", "FTIR.bmp"))


def test_manually_edited_meta_json_is_normalised(file_tree):
    text = '\ufeff{"Label": " FAKE", "material": "Latex", "subject": 7, "site": null,'
    text += '\r\n"finger": "", "ppi": "500", "scenario": "Pressure", "Simulated": "true", "note": [1]}'
    assert load_presentation(file_tree.write_files("ftir.png", text_files={"Meta.JSON": text})).meta == Meta(
        label="spoof", material="latex", subject="7", ppi=500, scenario="pressure", simulated=True
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"simulated": true',
        '[{"simulated": true}]',
        '{"simulated": "perhaps"}',
        '{"simulated": true, "Simulated": false}',
        '{"simulated": true, "ppi": 5}',
        '{"simulated": true, "ppi": NaN}',
        '{"simulated": true, "profile": {}}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
@pytest.mark.parametrize("target", [".", "ftir.png", "other.png"])
def test_invalid_meta_json_is_rejected(file_tree, text, target):
    with pytest.raises(UnscorableError, match=r"meta\.json") as exc_info:
        load_presentation(
            file_tree.write_files("ftir.png", "other.png", text_files={"meta.json": text}) / target
        )
    assert exc_info.value.reason is Reason.UNREADABLE_INPUT


@pytest.mark.parametrize("name", ["meta.json", "manifest.csv"])
def test_fifo_as_metadata_file_is_rejected_without_blocking(file_tree, name):
    root = file_tree.write_files("ftir.png")
    os.mkfifo(root / name)
    with pytest.raises(UnscorableError, match="not a regular file"):
        load_presentation(root)
