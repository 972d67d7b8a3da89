import os
import shutil
from pathlib import Path

import pytest

from raspireader_pad import load_presentation
from raspireader_pad.datasets.deduplication import compute_content_digest
from raspireader_pad.datasets.finding import find_labelled_dataset, find_labelled_samples, find_samples
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.verdict import Reason


def find_relative_paths(root):
    return [str(sample.path.relative_to(root)) for sample in find_samples(root)]


def find_meta_values(root, *fields):
    return [tuple(getattr(sample.meta, field) for field in fields) for sample in find_samples(root)]


def test_path_determines_label_material_and_subject(file_tree):
    root = file_tree.write_files(
        "Fake/7_2.png", "LIVE/ann_lee_1.png", "LIVE/site/bo/ftir.png", "spoof/Latex/day/c_1/direct.png",
        "spoof/d_1/ftir.png", "spoof/latex/e_1.png", "spoof/live/f_1.png",
    )  # fmt: skip
    assert find_meta_values(root, "label", "material", "subject") == [
        ("spoof", None, "7"),
        ("live", None, "ann_lee"),
        ("live", None, "bo"),
        ("spoof", "latex", "c"),
        ("spoof", None, "d"),
        ("spoof", "latex", "e"),
        ("live", None, "f"),
    ]


@pytest.mark.parametrize("subpath", ["spoof", "spoof/latex", "spoof/latex/a_1", "spoof/latex/a_1/ftir.png"])
def test_dataset_subset_keeps_its_labels(file_tree, subpath, monkeypatch):
    root = file_tree.write_files("spoof/latex/a_1/ftir.png", "spoof/latex/a_1/direct.png")
    assert find_meta_values(root / subpath, "label", "material", "subject") == [("spoof", "latex", "a")]
    monkeypatch.chdir(root / subpath.removesuffix("/ftir.png"))
    assert find_meta_values(Path(), "label", "material", "subject") == [("spoof", "latex", "a")]


def test_directories_above_the_root_give_no_metadata(file_tree):
    root = file_tree.write_files(
        "spoof/a/live/1.png", "spoof/a/misc/2.png", "live/b/gummy/3.png", "spoof/c/4.png",
        text_files={"spoof/c/manifest.csv": "path,label\n4.png,spoof"},
    )  # fmt: skip
    assert find_meta_values(root / "spoof/a", "label") == [("live",), (None,)]
    assert find_meta_values(root / "live/b", "label") == [(None,)]
    assert find_meta_values(root / "spoof/c", "label", "material") == [("spoof", None)]
    with pytest.raises(DataError, match=r"no label for .*2\.png; put .* manifest\.csv"):
        find_labelled_samples(root / "spoof/a")


def test_hidden_and_system_files_are_ignored(file_tree, caplog):
    ignored_files = [
        ".DS_Store",
        "._a.png",
        "Thumbs.db",
        "desktop.ini",
        "__MACOSX/a.png",
        ".git/a.png",
    ]
    assert find_relative_paths(
        file_tree.write_files("a.png", "b/ftir.png", "b/._ftir.png", *ignored_files)
    ) == ["a.png", "b"]
    assert not caplog.text


def test_no_image_is_skipped_silently(file_tree, caplog):
    root = file_tree.write_files(
        "a/color.png", "a/grey.png", "b/ftir.png", "b/copy.png", "b/deeper/c.png", "d.wsq"
    )
    assert find_relative_paths(root) == ["a/color.png", "a/grey.png", "b", "b/deeper/c.png", "d.wsq"]
    assert "copy.png" in caplog.text


def test_symbolic_links_are_followed_once(file_tree):
    root = file_tree.write_files("data/live/a_1/ftir.png", "pool/b_1.png", "unrelated/c.png") / "data"
    (root / "latest").symlink_to("live/a_1")
    (root / "live/loop").symlink_to("..")
    (root / "up").symlink_to("..")
    (root / "spoof").symlink_to("../pool")
    assert find_relative_paths(root) == ["live/a_1", "spoof/b_1.png"]


def test_missing_empty_or_too_deep_root_is_rejected(file_tree):
    root = file_tree.write_files("deep/" + "d/" * 40 + "a.png", text_files={"empty/notes.txt": ""})
    for name, message in {
        "missing": "does not exist",
        "empty": "no presentation",
        "deep": "directory depth 33; the limit is 32",
    }.items():
        with pytest.raises(DataError, match=message):
            find_samples(root / name)


def test_clip_is_one_presentation(file_tree):
    root = file_tree.write_files(
        "a.MP4", "b_1/press/1.png", "b_1/press/2.png", "c_1/press.avi", "Press/f1.png", "Press/f2.png"
    )
    assert find_relative_paths(root) == ["Press", "a.MP4", "b_1", "c_1"]
    for sample in [*find_samples(root), *find_samples(root / "b_1/press")]:
        assert sample.inspect_contents() == (False, True)
        with pytest.raises(UnscorableError, match="press clip") as exc_info:
            sample.drop_press().load()
        assert exc_info.value.reason is Reason.WRONG_INPUT


def test_clip_is_grouped_with_sibling_views_and_dataset_named_press_is_not_a_clip(file_tree):
    root = file_tree.write_files(
        "a/ftir.png", "a/press.mp4", "a/press.tif", "a/press/1.png", "press/live/b_1.png"
    )
    assert find_relative_paths(root) == ["a", "press/live/b_1.png"]
    assert list(find_samples(root)[0].drop_press().load().views) == ["ftir"]
    with pytest.raises(
        UnscorableError, match=r"more than one press clip: press\.mp4 and press\.tif and press;"
    ):
        find_samples(root)[0].load()


def test_corrupt_files_raise_only_on_load(file_tree):
    root = file_tree.write_files(
        "live/a/ftir.png", text_files={"live/a/meta.json": "{", "live/b.png": "text"}
    )
    samples = find_labelled_samples(root)
    assert len(samples) == 2
    for sample in samples:
        with pytest.raises(UnscorableError, match=r"is (invalid|corrupt)"):
            sample.load()


def test_manifest_overrides_meta_json_overrides_directory_names(file_tree):
    root = file_tree.write_files(
        "spoof/wax/a_1/ftir.png", "spoof/wax/b_1.png", "spoof/wax/c_1.png",
        text_files={
            "spoof/wax/a_1/meta.json": '{"material": "glue", "subject": "m", "site": "m", "simulated": true}',
            "manifest.csv": "path,label,subject,site,simulated\n"
            "spoof/wax/a_1,,x,,false\nspoof/wax/b_1.png,live",
        },
    )  # fmt: skip
    assert find_meta_values(root, "label", "material", "subject", "site", "simulated") == [
        ("spoof", "glue", "x", "m", True),
        ("live", None, "b", None, False),
        ("spoof", "wax", "c", None, False),
    ]
    assert all(sample.load().meta == sample.meta for sample in find_samples(root))


def test_manifest_exported_from_a_spreadsheet_is_parsed(file_tree):
    manifest = (
        "\ufeffsep=;\r\nPrints\r\n Path ;LABEL;Material;PPI\r\n"
        ".\\One\\A.PNG;Bona fide;n/a;500,5\r\n;;;\r\n"
        "one\\a.png;live;;\r\none/e\u0301.png;Attack;LATEX;\r\ntwo/ftir.png;Fake;Latex;1.900\r\n"
    )
    root = file_tree.write_files(
        "one/a.png", "one/é.png", "two/ftir.png", text_files={"Manifest.CSV": manifest}
    )
    expected = [("live", None, 500.5), ("spoof", "latex", None), ("spoof", "latex", 1900)]
    assert find_meta_values(root, "label", "material", "ppi") == expected
    assert find_labelled_samples(root / "Manifest.CSV") == find_samples(root)


def test_files_that_differ_only_in_case_keep_their_own_rows(file_tree):
    root = file_tree.write_files("A.png", "a.png", text_files={"manifest.csv": "path,label\na.png,live"})
    assert find_meta_values(root, "label") == [(None,), ("live",)]


def test_sample_path_reloads_the_same_presentation(file_tree):
    root = file_tree.write_files(
        "data/a.png", "data/sub/b/ftir.png", "data/c.png", "outside/d.png",
        text_files={
            "manifest.csv": "some,other,table",
            "data/manifest.csv": "path,label,ppi\na.png,live,1000\nsub/b,live,600\n../outside/d.png,live,900",
            "data/sub/manifest.csv": "path,label,ppi\nb/,spoof,700\n../c.png,live,800",
        },
    )  # fmt: skip
    samples = find_labelled_samples(root / "data")
    assert [sample.meta.ppi for sample in samples] == [1000, 800, 700, 900]
    for sample in samples:
        for reloaded in (load_presentation(sample.path), find_samples(sample.path)[0].load()):
            assert (compute_content_digest(reloaded), reloaded.meta.ppi) == (
                compute_content_digest(sample.load()),
                sample.meta.ppi,
            )


def test_edited_manifest_is_reloaded(file_tree):
    for ppi in (500, 600):
        root = file_tree.write_files(
            "a.png", text_files={"manifest.csv": f"path,label,ppi\na.png,live,{ppi}"}
        )
        assert load_presentation(root / "a.png").meta.ppi == ppi


def test_cached_manifest_is_reloaded_after_replacement(file_tree):
    for ppi in (500, 1000):
        root = file_tree.write_files(
            "a.png", text_files={"manifest.csv": f"path,label,ppi\na.png,live,{ppi}"}
        )
        os.utime(root / "manifest.csv", (0, 0))
        assert load_presentation(root / "a.png").meta.ppi == ppi


@pytest.mark.parametrize(
    ("text_files", "message"),
    [
        ({"manifest.csv": "path,label\nlive/a.png,1"}, "line 2: label '1'"),
        ({"manifest.csv": "path,label\nlive/a.png,live\nlive/a.png,spoof"}, "line 3: .* also on line 2"),
        ({"live/meta.json": '{"label": 0}'}, r"meta\.json: label '0'"),
    ],
)
def test_invalid_label_raises_only_when_labels_are_required(file_tree, text_files, message):
    root = file_tree.write_files("live/a.png", text_files=text_files)
    assert find_samples(root)[0].load().meta.label is None
    with pytest.raises(DataError, match=message):
        find_labelled_samples(root)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("number,label\na.png,live", "no column named 'path'"),
        ("path,label,ppi\na.png,live,72", "line 2: .*ppi"),
        ("path,label,subject\na.png,live,x\na.png,live,y", "another subject"),
        ("path,label\n,live", "line 2: .*path"),
        ("path,label\nb.png,spoof", r"no presentation at b\.png, and no row for .*a\.png"),
    ],
)
def test_invalid_manifest_is_rejected(file_tree, manifest, message):
    with pytest.raises(DataError, match=message):
        find_labelled_samples(file_tree.write_files("live/a.png", text_files={"live/manifest.csv": manifest}))


def test_orphan_manifest_rows_are_logged_and_skipped(file_tree, caplog):
    root = file_tree.write_files(
        "live/a.png", "spoof/b.png", text_files={"manifest.csv": "path,label\nlive/a.png,\nspoof/b.png,"}
    )
    shutil.rmtree(root / "spoof")
    assert [sample.path.name for sample in find_labelled_samples(root)] == ["a.png"]
    assert "spoof/b.png" in caplog.text


def test_unsupported_files_are_counted_and_named(file_tree):
    names = ["a_2.raw", "a_3.RAW", "a_4.an2", ".a_5.png", "README", "b_1/press/3.raw", "b_1/press/more"]
    root = file_tree.write_files(
        "live/a_1.png", "live/b_1/press/1.png", "live/b_1/press/2.png", "live/b_1/ftir.png",
        *(f"live/{name}" for name in names),
    )  # fmt: skip
    dataset = find_labelled_dataset(root)
    assert len(dataset.samples) == 2
    warnings = " ".join(dataset.warnings)
    assert "Skipped 3 files (suffix '.raw'" in warnings
    assert all(f"'live/{name}'" in warnings for name in names)


def test_dataset_of_only_unsupported_files_names_them(file_tree):
    with pytest.raises(DataError, match=r"no presentation.*Skipped 1 file.*a_1\.raw"):
        find_samples(file_tree.write_files("live/a_1.raw"))


@pytest.mark.parametrize("name", ["press.ts", "press.xyz"])
def test_undecodable_clip_is_a_fault_rather_than_ignored(file_tree, name):
    root = file_tree.write_files("ftir.png", text_files={name: "not a video", "press.txt": "notes"})
    with pytest.raises(UnscorableError, match=name):
        load_presentation(root)


@pytest.mark.parametrize(
    ("live", "spoof"),
    [("bonafide", "attack"), ("Real", "Fake"), ("Alive", "Spoof"), ("bona_fide", "attacks")],
)
def test_label_synonyms_apply_to_directories(file_tree, live, spoof):
    root = file_tree.write_files(f"a/{live}/x_1.png", f"b/{spoof}/wax/x_1.png")
    assert find_meta_values(root, "label", "material") == [("live", None), ("spoof", "wax")]


def test_manifest_column_synonyms_are_read_and_unused_columns_are_named(file_tree):
    manifest = (
        "Filename,is_live,Subject ID,DPI,attack_type,QualityScore\n"
        "1.png,TRUE,Na,1000,NA,50\n2.png,0,bo,NA,Latex,\nc_3.png,no,NA,500,N/A,\n"
    )
    root = file_tree.write_files("1.png", "2.png", "c_3.png", text_files={"manifest.csv": manifest})
    assert find_meta_values(root, "label", "subject", "ppi", "material") == [
        ("live", "Na", 1000, None),
        ("spoof", "bo", None, "latex"),
        ("spoof", "c", 500, None),
    ]
    [warning] = find_labelled_dataset(root).warnings
    assert "Unused columns in 'manifest.csv': 'QualityScore'." in warning
