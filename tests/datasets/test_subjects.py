import pytest

from raspireader_pad.datasets.finding import find_labelled_dataset, find_labelled_samples, find_samples
from raspireader_pad.errors import ConfigError, DataError

# Each layout maps a path to its subject, or to its subject and material.
LAYOUTS = {
    "PERSON_NUMBER": {
        "live/ann_lee_1.png": "ann_lee", "live/ann_ray_1.png": "ann_ray", "live/bo_12.png": "bo",
        "live/3fa9_1.png": "3fa9", "live/s1-000_f0i0.png": "s1-000", "live/val_1.png": "val",
        "live/subject_01_3.png": "subject_01", "live/李_1.png": "李", "spoof/x/bo_1.png": ("bo", "x"),
    },
    "LivDet 2009 Biometrika": {"Alive/12_3_1.tif": "12", "Alive/12_4_2.tif": "12", "Spoof/13_1_1.tif": "13"},
    "LivDet 2009 time series": {
        "Train/Alive/0056195_R1_3/0s.bmp": "0056195", "Train/Alive/0056195_L2_1/2s.bmp": "0056195",
        "Train/Alive/0077777_R1_1/0s.bmp": "0077777",
        "Train/Spoof/Gelatin/-0056195_R1_1/0s.bmp": ("0056195", "gelatin"),
    },
    "LivDet 2011 numbered": {
        "BiometrikaTrain/Live/1_1.png": "1", "ItaldataTrain/Live/2_1.png": "2",
        "BiometrikaTrain/Spoof/Silgum/2_10(1).png": ("2", "silgum"),
    },
    "LivDet 2011 Digital and Sagem": {
        "Live/2102157_R1 (9).bmp": "2102157", "Live/8144665_R2.bmp": "8144665",
        "Live/8144665_2_R20101012093011_enroll_1.bmp": "8144665",
    },
    "LivDet 2013 Biometrika": {
        "Live/083TLmdlBmk.png": "083", "Live/083.1TRidxBmk.png": "083", "Live/041Lidx.png": "041",
        "Spoof/Ecoflex/0083.3TrrLmdlBmk.png": ("083", "ecoflex"), "Live/082.TamLthbItd.png": "082",
    },
    "LivDet 2013 to 2015": {
        "Live/0310542_L1_1.bmp": "0310542", "Live/0310542_R5_3.bmp": "0310542", "Live/002_0_0.png": "002",
        "Fake/002_7_4(2).png": "002", "Fake/Body Double/003_1_4.png": ("003", "body double"),
    },
    "LivDet 2017 to 2021": {
        "Live/12_26_m_LEFT_INDEX_0.png": "12", "Live/12_26_m_RIGHT_THUMB_1.png": "12",
        "Fake/Mix1/13_30_f_LEFT_RING_0.png": ("13", "mix1"),
    },
    "FVC": {"live/DB1_B/101_1.tif": "101", "live/DB1_B/102_8.tif": "102", "live/DB2_B/101_1.tif": "101"},
    "NIST": {"live/00000007_plain_500_01.png": "00000007", "live/00000007_roll_500_01.png": "00000007"},
    "finger in the name": {
        "live/ann_left_index_1.png": "ann", "live/ann-R2-1.png": "ann", "live/bo_3_1.png": "bo",
        "live/bo thumb 2.png": "bo", "live/left_cy_1.png": "cy", "live/103__F_Left_index_finger.png": "103",
    },
    "unknown finger word": {
        "live/ann_daumen_1.png": "ann", "live/ann_zeige_1.png": "ann",
        "live/bo_daumen_1.png": "bo", "live/bo_zeige_1.png": "bo",
    },
    "label or material in the name": {
        "live/live_007_1.png": "007", "live/ann_live_1.png": "ann",
        "spoof/putty/putty_007_1.png": ("007", "putty"), "spoof/latex/ann_latex_1.png": ("ann", "latex"),
    },
    "common prefix": {"live/lab_001_1_1.png": "lab_001", "live/lab_002_1_1.png": "lab_002"},
    "date prefix": {"live/20270107_ann_1.png": "ann", "live/20270108_ann_1.png": "ann"},
    "no separator": {"live/ann1.png": "ann", "live/ann2.png": "ann", "live/p01f2.png": "p01"},
    "person directories": {
        "live/ann/1.png": "ann", "live/bo/left/IMG_0001.png": "bo", "live/day1/cy/thumb.png": "cy",
        "spoof/ann/1.png": "ann", "spoof/dee/1.png": "dee", "spoof/bo/putty/1.png": ("bo", "putty"),
        "spoof/latex/ann/1.png": ("ann", "latex"),
    },
    "person directories of numbered fingers": {
        "live/ann/1_1.png": "ann", "live/ann/002_1.png": "ann", "live/bo/1_1.png": "bo",
        "spoof/ann/1_1.png": "ann",
    },
    "person directories of clock times": {
        "live/donor_01/120431_700.png": "donor_01", "live/donor_01/120432_100.png": "donor_01",
        "live/donor_02/130000_5.png": "donor_02",
    },
    "person directories of named files": {
        "live/ann/ann_1.png": "ann", "live/bo/bo_1.png": "bo", "spoof/ann/ann_1.png": "ann",
    },
    "person above the label": {
        "ann/live/1.png": "ann", "ann/spoof/putty/1.png": ("ann", "putty"), "bo/live/1.png": "bo",
    },
    "site directories": {
        "live/office/ann_1.png": "ann", "live/office/bo_1.png": "bo", "live/lobby/cy_1.png": "cy",
    },
    "collection without meta.json": {
        "live/p-3d77ck_live-right-index-1/ftir.png": "p-3d77ck",
        "spoof/gelatin/p-3d77ck_gelatin-left-thumb-1/ftir.png": ("p-3d77ck", "gelatin"),
    },
    "kept captures by person": {
        "live/ann/20270107T003144Z-000000001-live/ftir.png": "ann",
        "live/ann/20270107T003150Z-000000002-spoof/ftir.png": "ann",
    },
}  # fmt: skip


def find_subjects_and_materials(root, subject_pattern=None):
    return {
        str(sample.path.relative_to(root)): (sample.meta.subject, sample.meta.material)
        for sample in find_labelled_samples(root, subject_pattern)
    }


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_common_layouts_are_grouped_by_person(file_tree, layout):
    assert find_subjects_and_materials(file_tree.write_files(*layout)) == {
        path.removesuffix("/ftir.png"): expected if isinstance(expected, tuple) else (expected, None)
        for path, expected in layout.items()
    }


@pytest.mark.parametrize(
    "paths",
    [
        ["live/1.png", "live/2.png"],
        ["train/live/IMG_0001.png", "test/live/IMG_0002.png"],
        ["live/ann_1.png", "spoof/latex/latex_1.png"],
        ["live/ann/1.png", "spoof/putty/1.png"],
        ["live/20270107_120431.png", "live/2027-01-07T12-04-32.png"],
        ["live/left_index_1.png", "live/thumb_2.png"],
        ["live/R1_0.png", "live/L2_0.png"],
        ["live/3fa9c1d2e4b5a697.png", "live/550e8400-e29b-41d4-a716-446655440000.png"],
        [f"live/{letter}xq.png" for letter in "abcdefghij"],
        [f"live/20270107T00314{index}Z-00000000{index}-live/ftir.png" for index in range(10)],
    ],
    ids=lambda paths: paths[-1],
)
def test_paths_without_a_person_stop_only_commands_that_need_subjects(file_tree, paths):
    root = file_tree.write_files(*paths)
    with pytest.raises(DataError, match=r"cannot tell people apart.*--subject-pattern"):
        find_labelled_samples(root)
    assert len(find_samples(root)) == len(paths)
    assert len(find_labelled_samples(root, ".+")) == len(paths)


@pytest.mark.parametrize("pattern", [r"-(\w+)$", r"(\d)-(?P<subject>[a-z]+)", "[a-z]+", r"^live/\d-(\w+)"])
def test_subject_pattern_replaces_inference_but_not_the_manifest(file_tree, pattern):
    root = file_tree.write_files(
        "live/1-ann.png", "live/2-ann.png", "live/3-bo.png",
        text_files={"manifest.csv": "path,label,subject\nlive/3-bo.png,,cy"},
    )  # fmt: skip
    assert [sample.meta.subject for sample in find_labelled_samples(root, pattern)] == ["ann", "ann", "cy"]


def test_invalid_or_unmatched_subject_pattern_is_rejected(file_tree):
    root = file_tree.write_files("live/7_1.png", "live/bo_1.png")
    with pytest.raises(DataError, match=r"finds no subject in live/bo_1\.png"):
        find_labelled_samples(root, r"^(\d+)_")
    with pytest.raises(ConfigError, match="not a regular expression"):
        find_labelled_samples(root, "(")


def test_summary_gives_counts_and_examples(file_tree):
    root = file_tree.write_files("Live/002_R1_0.png", "Live/003_R1_0.png", "Fake/002_L2_0.png")
    summary = find_labelled_dataset(root).subject_summary
    assert "Subjects: 2 (2 live, 1 spoof) in 3 presentations, from names" in summary
    assert "'Live/003_R1_0.png' is '003'" in summary
