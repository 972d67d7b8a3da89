from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raspireader_pad.datasets.splits import assign_subject_folds, index_subjects, split_by_subject
from raspireader_pad.presentation import Meta

META_LISTS = st.lists(
    st.builds(
        Meta,
        label=st.sampled_from(["live", "spoof"]),
        subject=st.sampled_from("abcdefgAB"),
        material=st.sampled_from([None, "wax", "glue"]),
    ),
    max_size=40,
)


def build_metas(label, subjects, count_per_subject=5, material=None):
    return [
        Meta(label=label, subject=str(name), material=material)
        for name in subjects
        for _ in range(count_per_subject)
    ]


@given(META_LISTS, st.integers(1, 5), st.integers(0, 99))
def test_folds_are_subject_disjoint_and_fold_zero_has_every_label(metas, fold_count, seed):
    folds = assign_subject_folds(metas, fold_count, seed)
    subjects = [meta.subject.lower() for meta in metas]
    assert len(set(zip(subjects, folds, strict=True))) == len(set(subjects))
    assert {meta.label for meta, fold in zip(metas, folds, strict=True) if fold == 0} == {
        meta.label for meta in metas
    }
    assert np.array_equal(assign_subject_folds(metas[::-1], fold_count, seed), folds[::-1])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("spoof_subjects", [range(4), range(100, 104)])
def test_four_spoof_subjects_are_assigned_to_four_different_folds(seed, spoof_subjects):
    metas = build_metas("live", range(40)) + build_metas("spoof", spoof_subjects, count_per_subject=10)
    counts = Counter(zip((meta.label for meta in metas), assign_subject_folds(metas, 4, seed), strict=True))
    assert counts == {
        (label, fold): size for label, size in [("live", 50), ("spoof", 10)] for fold in range(4)
    }


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_stratified_by_material(seed):
    metas = build_metas("spoof", "abc", material="wax") + build_metas("spoof", "def", material="glue")
    folds = assign_subject_folds(metas, 3, seed)
    assert len(set(zip((meta.material for meta in metas), folds, strict=True))) == 6


def test_split_matches_test_fraction_and_depends_on_the_seed():
    metas = build_metas("live", range(40)) + build_metas("spoof", range(100, 120))
    train_indices, test_indices = split_by_subject(metas, 0.25, seed=0)
    assert sorted([*train_indices, *test_indices]) == list(range(300))
    assert Counter(metas[index].label for index in test_indices) == {"live": 50, "spoof": 25}
    assert set(test_indices) != set(split_by_subject(metas, 0.25, seed=1)[1])


def test_subject_indices_ignore_case_and_follow_the_requested_order():
    names = ["bo", "Ann", None, "BO", "ann", ""]
    assert index_subjects(names).tolist() == [2, 1, 0, 2, 1, 0]
    assert index_subjects(names, sort=False).tolist() == [0, 1, 2, 0, 1, 2]
