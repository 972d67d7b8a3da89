from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raspireader_pad.datasets.finding import Sample
from raspireader_pad.errors import DataError
from raspireader_pad.evaluation import protocols
from raspireader_pad.presentation import Meta

SET_1 = ["gelatin", "pigmented ecoflex", "play-doh", "wood_glue", "transparency", "gold finger"]
SET_2 = ["dragonskin", "ecoflex", "monster latex", "crayola magic", "body latex", "2d paper"]


def build_samples(subject_count, spoof_subjects, materials=SET_1 + SET_2):
    metas = [
        Meta(label="live", subject=f"p{index}", site="aabc"[index % 4]) for index in range(subject_count)
    ]
    metas += [
        Meta(label="spoof", subject=name, material=material)
        for name in spoof_subjects
        for material in materials
    ]
    return [Sample(Path(str(index)), meta) for index, meta in enumerate(metas)]


def test_paper_materials_are_assigned_to_the_paper_sets():
    assert protocols.select_material_sets(build_samples(4, ["p0"]), seed=3) == (SET_1, SET_2)


@given(st.integers(8, 30), st.sampled_from(["p", "mould"]), st.integers(0, 99))
def test_train_and_test_sets_share_no_subject_material_or_site(subject_count, spoof_subject_prefix, seed):
    samples = build_samples(subject_count, [f"{spoof_subject_prefix}{index}" for index in range(6)])
    site_splits = protocols.build_paper_splits(samples, "b", seed)
    for split in site_splits + protocols.split_leave_one_material_out(samples, seed):
        assert not {sample.meta.subject for sample in split.train} & {
            sample.meta.subject for sample in split.test
        }
        assert not set(protocols.list_materials(split.train)) & set(protocols.list_materials(split.test))
    for split, test_materials in zip(site_splits, (SET_1, SET_2), strict=True):
        assert protocols.list_materials(split.test) == sorted(test_materials)
        assert {sample.meta.site for sample in split.test} == {"b", None}
        assert "b" not in {sample.meta.site for sample in split.train}


def test_error_names_the_missing_data():
    with pytest.raises(DataError, match="two materials or more"):
        protocols.build_paper_splits(build_samples(8, ["p0", "p2"], ["glue"]), "b", 0)
    with pytest.raises(DataError, match="the test set has no spoof presentations"):
        protocols.build_paper_splits(build_samples(8, ["p0"]), "b", 0)
    with pytest.raises(DataError, match="the sites are: a, b, c"):
        protocols.select_held_out_site(build_samples(8, []), "d")
